"""Passes that read their tokens on the device, and rows that pass between a model and its drafting head."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from elinvar import LLM, SamplingParams
from elinvar.backend.base import ALL_MASKED, AheadSpans, Capacity, SampleRequest, Span
from elinvar.backend.ops.exchanges import Port
from elinvar.engine.passes import PlainPasses
from elinvar.engine.speculation.model_proposer import ModelProposer
from tests.backend.cuda.test_start_up import attending, few_graphs, needs_gpu  # noqa: F401
from tests.engine.test_invariance import random_workload

from elinvar.backend.cuda import staging  # isort: skip
from elinvar.backend.cuda.backend import CudaBackend  # isort: skip

CAPACITY = Capacity(rows=15, outputs=3, spans=3, context=64)


@pytest.mark.slow
@pytest.mark.usefixtures("few_graphs")
def test_a_pass_that_runs_ahead_reads_the_tokens_of_its_sources():
    ahead, plain = attending(CudaBackend(1)), attending(CudaBackend(1))
    ahead.warm_up(CAPACITY)
    prompts = [Span([1, 2], 0, 1, [[block]]) for block in range(3)]
    only = {token: np.array([1 << token, 0, 0, 0], np.uint8) for token in (3, 7)}
    requests = [SampleRequest(row, allowed=mask) for row, mask in enumerate([only[3], only[3] * 0, only[7]])]
    ahead.launch(prompts)
    outcome = ahead.collect(requests, AheadSpans([2, 1, 0], [2, 2, 2], [[[2]], [[1]], [[0]]]))
    assert [token for token, *_ in outcome[1]] == [3, ALL_MASKED, 7]
    assert ahead.collect([]) == ([], [])

    plain.step(prompts)
    plain.step([Span([7], 2, 1, [[2]]), Span([3], 2, 1, [[0]])])
    assert ahead.logits()[::2].tobytes() == plain.logits().tobytes()


def test_requests_that_are_repeated_have_the_noise_of_the_next_position():
    program = CudaBackend(1).compile(lambda ops: ops.receive(200, Port()), [], [])
    program.set_logits(np.zeros((1, 200), np.float32))
    requests = [SampleRequest(0, temperature=1.0, seed=seed, position=5) for seed in (1, 2)]
    _, first = program.collect(requests)
    _, second = program.collect_again(None)
    assert first != second == program.sample([request._replace(position=6) for request in requests])


@pytest.mark.usefixtures("few_graphs")
def test_a_ports_rows_pass_through_graphs():
    port = Port()
    program = CudaBackend(1).compile(
        lambda ops: ops.send(ops.output_rows(ops.scale(ops.receive(5, port), 2.0)), port), [], []
    )
    program.warm_up(CAPACITY._replace(rows=40, samples=False))
    for counts in ([1, 1, 1], [4, 2], [40], [1]):
        rows = port.rows = np.random.default_rng(0).normal(size=(sum(counts), 5)).astype(np.float32)
        program.step([Span([0] * count, 0, 1, []) for count in counts])
        assert np.array_equal(port.rows, 2 * rows[np.cumsum(counts) - 1])


@needs_gpu
def test_copies_that_wait_for_a_busy_device_keep_their_words():
    target = torch.zeros(1000, dtype=torch.int32, device="cuda")

    def round_trips():
        downloads = []
        for value in range(20):
            staging.send_to(target, np.full(1000, value, np.int32))
            downloads.append(staging.Download(target))
        return downloads

    round_trips()
    torch.cuda._sleep(10**8)
    assert [set(download.wait().tolist()) for download in round_trips()] == [{value} for value in range(20)]


@needs_gpu
def test_waiting_for_a_download_does_not_wait_for_later_launches():
    download = staging.Download(torch.ones(4, dtype=torch.int32, device="cuda"))
    torch.cuda._sleep(2 * 10**9)
    assert download.wait().tolist() == [1] * 4
    assert not torch.cuda.current_stream().query()


@needs_gpu
@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_running_ahead_changes_no_answer(request, model):
    options = {"device": "cuda", "kv_cache_tokens": 4096, "max_num_seqs": 16, "state_snapshots": 16}
    ahead, plain = (LLM(request.getfixturevalue(model), **options) for _ in range(2))
    plain._engine._passes = PlainPasses(plain._engine.program)
    program = ahead._engine.program
    program.collect_again = mock.Mock(wraps=program.collect_again)
    workload = random_workload(random.Random(2), 20)
    workload.append(([6] * 30, SamplingParams(seed=1, n=3, max_tokens=250, ignore_eos=True, logprobs=1)))
    prompts, params = zip(*workload, strict=True)
    assert ahead.generate(prompts, params) == plain.generate(prompts, params)
    assert program.collect_again.call_count > 100


@needs_gpu
@pytest.mark.parametrize("drafter", ["head", "model"])
def test_drafts_change_no_answer(tmp_path, monkeypatch, drafter):
    from tests.support.heads import write_with_head

    model, _ = write_with_head(tmp_path, "qwen3_5_text")
    observe = ModelProposer.observe
    # Drafting pays where steps seem slow.
    monkeypatch.setattr(ModelProposer, "observe", lambda self, batch, seconds: observe(self, batch, 60))
    options = {"device": "cuda", "kv_cache_tokens": 1024, "max_num_seqs": 4, "state_snapshots": 4}
    drafting = {"speculate": "mtp"} if drafter == "head" else {"draft_model": str(model)}
    llm = LLM(model, **options, **drafting)
    params = SamplingParams(seed=1, max_tokens=40, temperature=4, logit_bias={50: 60, 51: 60}, logprobs=1)
    prompts = [list(range(5, 55)), [9] * 3]
    assert llm.generate(prompts, params) == LLM(model, **options).generate(prompts, params)
    assert llm._engine.stats.accepted_drafts > 0
