"""Vectors and scores under the promise, in the engines of encoders and of decoders."""

import asyncio
import os
import random
import signal

import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

from elinvar import LLM, AsyncLLM
from elinvar.backend.cpu import _kernels
from elinvar.engine.jobs.pooling import pooled_event
from elinvar.errors import ElinvarError, SetupError
from elinvar.request.pooling import NO_SAMPLING, Pooling
from elinvar.request.request import Request
from tests.support import encoders

LONGEST = 1100


def texts_of(lengths, seed=0):
    """Token ids. Every second text begins as the one before it."""
    rng = random.Random(seed)
    texts = []
    for index, length in enumerate(lengths):
        shared = texts[-1][: length - 1] if index % 2 else []
        texts.append(shared + [rng.randrange(5, 200) for _ in range(length - len(shared))])
    return texts


def add(engine, request_id, text, submission):
    request = Request(prompt=tuple(text), params=NO_SAMPLING, seed=0, allow_empty=True, pooling=Pooling())
    engine.add(request_id, request, submission)


def run(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return encoders.write_embedder(folder, "modernbert", max_position_embeddings=LONGEST)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("family", encoders.EMBEDDERS)
def test_no_setting_changes_a_bit(tmp_path, monkeypatch, family, quantization):
    model = encoders.write_embedder(tmp_path, family)
    texts = texts_of([1, 140, 49, 47, 70, 70, 2])
    lonely = LLM(model, quantization=quantization, threads=1, enable_prefix_caching=False)
    alone = np.stack([lonely.embed(text) for text in texts])
    for index, kernel_set in enumerate(_kernels.supported_sets()):
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        options = {"threads": 3 - index, "max_num_batched_tokens": [1000, 33, 100][index]}
        llm = LLM(model, quantization=quantization, **options)
        assert llm.fingerprint == lonely.fingerprint
        assert llm.embed(texts[::-1])[::-1].tobytes() == alone.tobytes()


def test_a_decoder_reuses_prefixes_and_takes_a_text_that_fills_its_cache(tmp_path):
    model = encoders.write_embedder(tmp_path, "qwen3")
    texts = texts_of([200, 256, 100, 90])
    alone = LLM(model, threads=1, enable_prefix_caching=False).embed(texts)
    llm = LLM(model, threads=1, kv_cache_tokens=256, max_num_batched_tokens=40)
    assert llm.embed(texts).tobytes() == alone.tobytes()
    assert llm._engine.stats.cached_tokens >= 64
    assert llm._engine.stats.used_blocks == 0


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_query_passes_a_backlog_and_every_text_ends_once(tmp_path, family):
    engine = LLM(encoders.write_embedder(tmp_path, family), threads=1)._engine
    for request_id, text in enumerate(texts_of([100] * 40)):
        add(engine, request_id, text, submission=0)
    events = engine.step()
    add(engine, 40, [7, 8], submission=1)
    events += engine.cancel(39) + engine.cancel(39) + engine.step()
    assert 40 in dict(events)
    events += run(engine)
    endings = sorted((request_id, event.finish_reason) for request_id, event in events)
    assert endings == [(each, "cancelled" if each == 39 else "stop") for each in range(41)]


def test_short_texts_pass_a_long_one_which_keeps_its_bits(long_model):
    llm = LLM(long_model, threads=1, max_model_len=LONGEST)
    long, other, short = texts_of([LONGEST, 600, 5], seed=1)
    expected = [llm.embed(text, normalize=False).tobytes() for text in (long, other, short)]
    engine = llm._engine
    engine.clock = iter(range(10**6)).__next__  # Every slice is over at once.
    add(engine, 0, long, submission=0)
    add(engine, 1, other, submission=0)
    assert engine.step() == []
    add(engine, 2, short, submission=1)
    found = [(request_id, event._pooled) for request_id, event in run(engine)]
    assert found == [(each, expected[each]) for each in (2, 0, 1)]


def test_a_long_text_can_be_cancelled_while_it_runs(long_model):
    llm = LLM(long_model, threads=1, max_model_len=LONGEST)
    long, other = texts_of([LONGEST, 600])
    expected = llm.embed(other, normalize=False).tobytes()
    engine = llm._engine
    engine.clock = iter(range(10**6)).__next__
    add(engine, 0, long, submission=0)
    add(engine, 1, other, submission=0)
    engine.step()
    assert engine.stats.running == 1
    assert [event.finish_reason for _, event in engine.cancel(0)] == ["cancelled"]
    assert [(request_id, event._pooled) for request_id, event in run(engine)] == [(1, expected)]


@pytest.mark.parametrize(("family", "table"), [("bert", "word_embeddings"), ("qwen3", "embed_tokens")])
def test_a_text_that_overflows_fails_alone(tmp_path, family, table):
    model = encoders.write_embedder(tmp_path, family)
    tensors = load_file(model / "model.safetensors")
    next(tensor for name, tensor in tensors.items() if table in name)[250] = np.tile([3e38, -3e38], 32)
    save_file(tensors, model / "model.safetensors")
    llm = LLM(model, threads=1)
    expected = llm.embed([7, 8], normalize=False).tobytes()
    with pytest.raises(ElinvarError, match="not finite"):
        llm.embed([7, 250])
    add(llm._engine, 100, [7, 250, 9], submission=0)
    add(llm._engine, 101, [7, 8], submission=0)
    events = dict(run(llm._engine))
    assert events[100].finish_reason == "error"
    assert events[101]._pooled == expected


@pytest.mark.parametrize(("family", "options"), [("bert", {}), ("qwen3", {"kv_cache_tokens": 224})])
def test_a_crash_changes_no_vector(tmp_path, family, options):
    model = encoders.write_embedder(tmp_path, family)
    texts = texts_of([200] * 400)
    expected = LLM(model, threads=1).embed(texts)

    async def embed_through_a_crash():
        async with AsyncLLM(model, threads=1, **options) as llm:
            (replica,) = llm._engine.replicas
            embedding = asyncio.create_task(llm.embed(texts))
            while not replica.stats.steps:
                await asyncio.sleep(0.001)
            os.kill(replica._worker._process.pid, signal.SIGKILL)
            return await embedding, replica.restarts

    vectors, crashes = asyncio.run(embed_through_a_crash())
    assert (vectors.tobytes(), crashes) == (expected.tobytes(), 1)


def test_an_encoder_says_that_flags_for_a_cache_have_no_effect(tmp_path, caplog):
    model = encoders.write_embedder(tmp_path)
    assert LLM(model, attention="int8", kv_cache_dtype="int8").fingerprint == LLM(model).fingerprint
    assert [message.split()[0] for message in caplog.messages] == ["--attention", "--kv-cache-dtype"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "{{ messages }}"}, "--chat-template is for models that generate"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size is only for models that generate"),
    ],
)
def test_flags_that_a_reranker_cannot_obey_are_refused(tmp_path, options, message):
    with pytest.raises(SetupError, match=message):
        LLM(encoders.write_causal_reranker(tmp_path), task="rerank", **options)


def test_scores_are_sigmoids_at_any_size():
    logits = np.array([-3e38, -1e5, -104, -80, -1.5, -0.0, 1e-30, 0.3, 17, 1e5, 3e38], np.float32)
    found = [pooled_event(Pooling(sigmoid=True), logit[None])._pooled for logit in logits]
    assert b"".join(found) == scipy.special.expit(logits.astype(np.float64)).astype("<f4").tobytes()


def test_a_vector_of_zeros_stays_one():
    assert pooled_event(Pooling(normalize=True), np.zeros(4, np.float32))._pooled == bytes(16)
