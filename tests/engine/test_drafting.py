"""A draft model or a model's own head changes no bit, and drafts only as far as that pays."""

import asyncio
import random
import shutil
from dataclasses import replace

import pytest

from elinvar import LLM, AsyncLLM, SamplingParams, SetupError
from elinvar.engine.scheduling.proposer import MAX_DRAFT
from elinvar.engine.speculation.model_proposer import ModelProposer
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.support import tiny
from tests.support.heads import write_with_head
from tests.support.scheduling import Rig
from tests.support.shards import in_shards

RECIPE = {"max_model_len": CONTEXT}
LONG = SamplingParams(seed=5, max_tokens=100, ignore_eos=True, logprobs=1)


@pytest.fixture
def eager(monkeypatch):
    """Drafting never pays on a tiny model, so its steps are taken to last a minute."""
    observe = ModelProposer.observe
    monkeypatch.setattr(ModelProposer, "observe", lambda self, batch, seconds: observe(self, batch, 60))


def check_exact(model, drafting, size=10, runs=3):
    rng = random.Random(0)
    workload = random_workload(rng, size)
    expected = alone(model, RECIPE, workload)
    drafted = accepted = 0
    for _ in range(runs):
        options = random_options(rng) | {"speculate": None, "max_num_seqs": rng.choice([1, 3])}
        outputs, stats = with_llm(model, RECIPE | options | drafting, workload)
        assert outputs == expected, options
        drafted += stats.drafted_tokens
        accepted += stats.accepted_drafts
    assert drafted > accepted > 0


def test_a_draft_model_changes_no_bit(tiny_model, eager):
    check_exact(tiny_model, {"draft_model": tiny_model}, size=24)


@pytest.mark.slow
def test_nor_does_a_hybrid_that_drafts_for_a_hybrid(hybrid_model, eager):
    check_exact(hybrid_model, {"draft_model": hybrid_model})


@pytest.mark.slow
@pytest.mark.parametrize("padding", [-40, 90])
def test_nor_one_with_windows_a_shorter_context_and_other_padding(padding, tmp_path, eager):
    size = tiny.TOKENS + 50
    served = tiny.write_model(tmp_path / "served", vocab_size=size)
    settings = {"model_type": "mistral", "sliding_window": 40, "max_position_embeddings": 150}
    drafter = tiny.write_model(tmp_path / "drafter", vocab_size=size + padding, **settings)
    check_exact(served, {"draft_model": drafter}, size=24, runs=2)


def test_nor_one_that_drafts_for_shards(tiny_model, eager):
    with in_shards(2, 2, lambda: 2):
        llm = LLM(tiny_model, draft_model=tiny_model, threads=1)
    assert llm.generate("one", LONG) == LLM(tiny_model).generate("one", LONG)
    assert llm._engine.stats.accepted_drafts


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm4_moe_lite"])
def test_nor_the_models_own_head(family, tmp_path, eager):
    folder, _ = write_with_head(tmp_path, family)
    assert LLM(folder, speculate="mtp").fingerprint == LLM(folder).fingerprint
    check_exact(folder, {"speculate": "mtp"}, runs=2)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_a_drafter_with_the_same_weights_guesses_the_same_noise(model, temperature, request, eager):
    folder = request.getfixturevalue(model)
    llm = LLM(folder, draft_model=folder, quantization="int8", attention="int8")
    llm.generate(list(range(3, 200)) * 3, replace(LONG, temperature=temperature, top_k=40))
    stats = llm._engine.stats
    assert stats.accepted_drafts == stats.drafted_tokens > 70


def test_an_answer_with_drafts_survives_a_crash(tiny_model, tiny_llm):
    params = replace(LONG, max_tokens=3000)

    async def run():
        async with AsyncLLM(tiny_model, draft_model=tiny_model) as llm:
            tokens = []
            worker = llm._engine.replicas[0]._worker
            async for event in llm.stream("one", params):
                tokens.append(event.logprob)
                if len(tokens) == 20:
                    worker._process.kill()
            assert llm._engine.replicas[0]._worker is not worker
            return tokens

    assert asyncio.run(run()) == tiny_llm.generate("one", params)[0].outputs[0].logprobs


@pytest.mark.slow
def test_real_weights(small_model, small_llm, eager):
    llm = LLM(small_model, quantization="int8", draft_model=small_model)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    params = replace(LONG, max_tokens=40, temperature=0.7)
    assert llm.chat(chat, params) == small_llm.chat(chat, params)
    assert llm._engine.stats.steps < 20


def test_what_cannot_draft_is_refused_by_name(tiny_model, hybrid_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<|pad|>", "<|other|>")
    )
    for model, options, message in [
        (tiny_model, {"draft_model": other}, f"--draft-model {other} has another vocabulary: its token 0"),
        (tiny_model, {"draft_model": tmp_path / "absent"}, "absent"),
        (tiny_model, {"draft_model": tiny_model, "speculate": "ngram"}, "give only one"),
        (tiny_model, {"speculate": "mtp"}, "mtp is for Qwen3.5"),
        (hybrid_model, {"speculate": "mtp"}, "was saved without it"),
        (hybrid_model, {"speculate": "mtp", "tensor_parallel_size": 2}, "parallel layout"),
    ]:
        with pytest.raises(SetupError, match=message):
            LLM(model, **options)


class Simulation:
    """Plays a drafter, and keeps a clock. A step of the served model takes 1, or more for many rows."""

    def __init__(self, acceptance, guess_cost=0.1, free_rows=6):
        self.acceptance = acceptance
        self.now = 0.0
        self._guess_cost = guess_cost
        self._free_rows = free_rows
        self._rng = random.Random(0)
        self._read = {}

    def backlog(self, sequence):
        return sequence.tokens.length - self._read.get(sequence, 0)

    def prepare(self, sequence):
        return True

    def read(self, sequence, count):
        self._read[sequence] = self._read.get(sequence, 0) + count
        self.now += 0.04 * count * self._guess_cost / 10

    def guess(self, drafts):
        for sequence in drafts:
            self.read(sequence, self.backlog(sequence))
        self.now += 0.04 * self._guess_cost
        return [(int(self._rng.random() >= self.acceptance), -0.5, [], 0) for _ in drafts]

    def observe(self, batch):
        pass

    def forget(self, sequence):
        pass

    def seconds(self, clients, drafts=True):
        """For ten answers to each client, in which every token is 0."""
        proposer = ModelProposer(self, 2, lambda: self.now) if drafts else None
        rig = Rig(proposer=proposer)
        scheduler = rig.scheduler
        started = self.now
        for _ in range(10):
            for _ in range(clients):
                rig.add(30, new_tokens=100)
            while scheduler.running or scheduler.waiting:
                batch = scheduler.schedule()
                rows = sum(len(span.tokens) for span in batch.spans)
                assert all(len(chunk.draft) <= MAX_DRAFT for chunk in batch.chunks)
                seconds = 0.04 * max(1 + rows / 100, rows / self._free_rows)
                self.now += seconds
                for chunk in batch.chunks:
                    scheduler.commit(chunk)
                    while chunk.reaches_end and chunk.sequence in scheduler.running:
                        scheduler.append(chunk, 0)
                        if chunk.sequence.tokens.length == chunk.sequence.max_length:
                            scheduler.remove(chunk.sequence)
                scheduler.observe(batch, seconds, seconds)
        return self.now - started

    def speedup(self, clients=1):
        return self.seconds(clients, drafts=False) / self.seconds(clients)


@pytest.mark.parametrize(
    ("simulation", "clients", "least"),
    [
        ({"acceptance": 0.9}, 1, 2.2),
        ({"acceptance": 0.6}, 1, 1.4),
        ({"acceptance": 0.9}, 2, 1.5),
        ({"acceptance": 0.0}, 1, 0.97),
        ({"acceptance": 0.1}, 1, 0.97),
        ({"acceptance": 0.9, "guess_cost": 1}, 1, 0.97),
        ({"acceptance": 0.8}, 8, 0.97),
        ({"acceptance": 0.8, "free_rows": 1}, 1, 0.97),
    ],
    ids=str,
)
def test_drafts_are_as_long_as_pays(simulation, clients, least):
    assert Simulation(**simulation).speedup(clients) >= least
