"""What a program does before its first request: compiling, capturing graphs, and measuring its memory."""

import asyncio
import contextlib
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch

from elinvar import LLM, SamplingParams
from elinvar.backend import devices
from elinvar.backend.base import NO_BLOCK, Attention, CacheShape, Capacity, SampleRequest, Span
from elinvar.backend.cpu import CpuBackend
from elinvar.errors import SetupError
from elinvar.frontend.supervisor import Replica
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.worker import messages
from tests.engine.test_invariance import random_workload
from tests.support import tiny

triton = pytest.importorskip("triton")

from elinvar.backend.cuda import cuda_graphs, program, shapes  # noqa: E402
from elinvar.backend.cuda.backend import CudaBackend  # noqa: E402
from elinvar.backend.cuda.batch import BatchShape  # noqa: E402

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")


@pytest.fixture
def few_graphs(monkeypatch):
    """In the interpreter a graph's launches are simply made again, on the same buffers."""
    if not HAS_GPU:
        monkeypatch.setattr(cuda_graphs, "capture", list)
        monkeypatch.setattr(program, "eager_shapes", lambda capacity: [])


def attending(backend, window=0):
    rows = np.random.default_rng(0).normal(size=(9, 96)).astype(np.float32)
    table = backend.pack([rows], "none")

    def forward(ops):
        return ops.output_rows(ops.attention(ops.embed(table), None, Attention(0, 0, 1, 0.2, window)))

    return backend.compile(forward, [CacheShape("f16", 1, 1, 32)], [4])


@pytest.mark.slow
def test_padded_graphs_give_the_bits_of_plain_launches_and_padding_writes_nothing(few_graphs):
    graphed, plain = attending(CudaBackend(1)), attending(CudaBackend(1))
    graphed.pools[0][:] = plain.pools[0][:] = 0xFF
    graphed.warm_up(Capacity(rows=15, outputs=5, spans=3, context=64))
    assert (graphed.pools[0] == 0xFF).all()
    steps = [
        [Span([1, 2, 3], 0, 1, [[0]]), Span([4], 0, 0, [[1]]), Span([5, 6], 0, 2, [[2]])],
        [Span([7], 3, 1, [[0]]), Span([8], 1, 1, [[1]]), Span([1], 2, 1, [[2]])],
        [Span([3] * 17, 4, 1, [[0]])],  # It is too large for any graph.
    ]
    for spans in steps:
        requests = [SampleRequest(0, top_logprobs=0)]
        assert graphed.step(spans, requests) == plain.step(spans, requests)
        assert graphed.logits().tobytes() == plain.logits().tobytes()
    assert torch.equal(graphed.pools[0], plain.pools[0])


@pytest.mark.parametrize("spans", [1, 7, 256, 1000])
def test_every_small_step_has_a_graph_with_little_padding(spans):
    graphed = shapes.graph_shapes(Capacity(8192, spans + 256, spans, 4096), takes_whole_texts=False)
    assert len(graphed) == len(set(graphed)) < 40
    for rows in range(1, spans + 1):
        padded = next(shape for shape in graphed if shape.holds(BatchShape(rows, rows, rows)))
        assert padded.is_decoding
        assert padded.rows <= (2 * rows if rows < 32 else 1.5 * rows)
    mixed = [shape for shape in graphed if not shape.is_decoding]
    assert all(shape.rows > max(shape.outputs, shape.spans) for shape in mixed)
    assert mixed[0].holds(BatchShape(12, 12, 1))
    assert mixed[-1].holds(BatchShape(512, min(spans, 256), min(spans, 256)))


@pytest.mark.parametrize(
    "span",
    [
        Span([], 0, 0, [[0]]),
        Span([1], -1, 1, [[0]]),
        Span([1], 0, 2, [[0]]),
        Span([9], 0, 1, [[0]]),
        Span([-1], 0, 1, [[0]]),
        Span([1], 0, 1, []),
        Span([1], 32, 1, [[0]]),
        Span([1], 0, 1, [[4]]),
        Span([1], 38, 1, [[NO_BLOCK, 0]]),
        Span([1], 39, 1, [[NO_BLOCK, 0, 4]]),
        Span([1], 0, 1, [[0]], drafts=1),
        Span([1, 1], 0, 1, [[0]], checkpoints=(1, 1)),
        Span([1, 1], 0, 1, [[0]], checkpoints=(2,), drafts=1),
        Span([1], 3, 1, [[0]], checkpoints=(3,)),
    ],
)
def test_a_bad_span_is_refused_as_on_the_cpu(span):
    spans = [Span([1], 39, 1, [[NO_BLOCK, 1]], checkpoints=(40,)), span]
    with pytest.raises(ValueError) as expected:
        attending(CpuBackend(1), window=8).step(spans)
    with pytest.raises(ValueError) as found:
        attending(CudaBackend(1), window=8).step(spans)
    assert str(found.value) == str(expected.value)


def test_a_table_that_changes_in_place_is_read_again():
    attention = attending(CudaBackend(1))
    span = Span([1], 0, 1, [[0]])
    attention.step([span])
    span.tables[0][0] = 4
    with pytest.raises(ValueError, match="outside the cache"):
        attention.step([span])


def test_only_a_gpu_has_a_larger_budget_by_default(monkeypatch):
    monkeypatch.setattr(devices, "is_interpreted", lambda: False)
    assert EngineOptions(device="cuda").max_num_batched_tokens == 8192
    assert EngineOptions(device="cuda", max_num_batched_tokens=384).max_num_batched_tokens == 384
    assert EngineOptions().max_num_batched_tokens == 384


@pytest.mark.parametrize(
    ("free", "demanded", "room"),
    [(64, 0, 54), (64, 57, 57), (64, math.inf, 61), (10, 0, 6), (2.5, 0, 0)],
)
def test_caches_fill_nine_tenths_of_the_card_unless_the_flags_demand_more(monkeypatch, free, demanded, room):
    """In GiB, on a card of 80 with a largest step of 2."""
    monkeypatch.setattr(CudaBackend, "_measure_step", lambda *arguments: 2 << 30)
    monkeypatch.setattr(CudaBackend, "free_bytes", lambda self: free * 2**30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 80 << 30))
    assert CudaBackend(1).room_for_caches(None, [], None, demanded * 2**30) == room << 30


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_a_gpus_worker_may_be_silent_while_it_compiles(monkeypatch, device):
    monkeypatch.setattr(devices, "is_interpreted", lambda: False)
    info = EngineInfo(fingerprint="", vocab_size=9, max_model_len=64, kv_cache_tokens=64, description="")

    def launch(load, on_report, on_exit):
        loop = asyncio.get_running_loop()
        loop.call_later(0.01, on_report, messages.Alive())
        loop.call_later(0.3, on_report, messages.Ready(info))
        return mock.Mock(connect=mock.AsyncMock())

    owner = mock.Mock(**{"catalog.weights.snapshot": None})
    load = messages.Load("model", EngineOptions(device=device, worker_timeout=0.05))
    with pytest.raises(SetupError, match="fell silent") if device == "cpu" else contextlib.nullcontext():
        assert asyncio.run(Replica(launch, owner).start(load, mock.Mock())) == info


@needs_gpu
@pytest.mark.parametrize("drafting", ["none", "ngram", "model"])
def test_nothing_compiles_or_is_captured_on_a_request(tiny_model, monkeypatch, drafting):
    options = {"none": {}, "ngram": {"speculate": "ngram"}, "model": {"draft_model": str(tiny_model)}}
    llm = LLM(tiny_model, device="cuda", kv_cache_tokens=16384, max_num_seqs=24, **options[drafting])
    compiled = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    llm.generate(*zip(*random_workload(random.Random(1), 30), strict=True))
    for length in (1, 16, 513, 3000):
        llm.generate([7] * length, SamplingParams(max_tokens=20, ignore_eos=True))
    assert compiled == []


@needs_gpu
def test_graphs_give_the_bits_of_plain_launches(tiny_model):
    graphed, plain = (LLM(tiny_model, device="cuda", kv_cache_tokens=8192, max_num_seqs=40) for _ in range(2))
    plain._engine.program.cuda_graphs = None
    prompts = [[5 + index] * (1 + 7 * index) for index in range(50)]
    params = [
        SamplingParams(seed=seed, max_tokens=3 * seed + 1, ignore_eos=True, logprobs=1) for seed in range(50)
    ]
    assert graphed.generate(prompts, params) == plain.generate(prompts, params)
    assert graphed.generate(prompts[:3], params[9]) == plain.generate(prompts[:3], params[9])


@needs_gpu
def test_no_step_takes_more_memory_than_was_measured(tmp_path, monkeypatch):
    measured = []
    measure = CudaBackend._measure_step
    monkeypatch.setattr(
        CudaBackend, "_measure_step", lambda *args: measured.append(measure(*args)) or measured[0]
    )
    model = tiny.write_model(tmp_path, vocab_size=32768, max_position_embeddings=32768)
    llm = LLM(model, device="cuda", kv_cache_tokens=65536)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    heavy = SamplingParams(max_tokens=4, top_p=0.9, logprobs=5, ignore_eos=True)
    llm.generate([[5 + index] * 40 for index in range(256)], heavy)
    llm.generate([6] * 30000, heavy)
    llm.generate([7] * 600, SamplingParams(max_tokens=1, prompt_logprobs=5))
    assert 0 < torch.cuda.max_memory_allocated() - before <= measured[0]
