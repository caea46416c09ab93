"""Several models with real workers: their turns, their memory and their crashes."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import psutil
import pytest

from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint.locate import locate
from elinvar.errors import UnavailableError
from elinvar.frontend import client, residency
from elinvar.frontend.registry import ModelRegistry
from elinvar.request.options import EngineOptions
from elinvar.worker.footprint import footprint_of
from tests.support import tiny
from tests.support.encoders import write_embedder

SHORT = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
LONG = SamplingParams(seed=2, max_tokens=400, ignore_eos=True)


@asynccontextmanager
async def started(models):
    registry = ModelRegistry(models)
    try:
        async with asyncio.timeout(200):
            await registry.start()
            yield registry.engines.values()
    finally:
        registry.close()
        await registry.wait_closed()


def run_with(check, options, **models):
    async def run():
        async with started({name: (str(model), options) for name, model in models.items()}) as engines:
            await check(*engines)

    asyncio.run(run())


def submit(engine, params):
    return engine.submit(engine.input_processor.completions(["one"], params))


async def events_of(subscription):
    return [event async for events in subscription for _, event in events]


async def tokens_of(subscription):
    return [event.token_id for event in await events_of(subscription)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def worker_of(engine):
    return psutil.Process(engine.replicas[0]._worker._process.pid)


def room_for_one(model):
    """Options under which one such model fits, and two do not."""
    return EngineOptions(memory_gb=1.5 * footprint_of(locate(str(model)), EngineOptions()).useful / 1e9)


@pytest.fixture(scope="module")
def expected(tiny_llm):
    return {
        params.seed: list(tiny_llm.generate("one", params)[0].outputs[0].token_ids)
        for params in (SHORT, LONG)
    }


def test_models_keep_their_bits_and_one_that_stops_or_dies_touches_no_other(tiny_model, expected):
    async def check(first, second):
        assert first.memory_bytes + second.memory_bytes <= 0.1e9
        together = await asyncio.gather(tokens_of(submit(first, LONG)), tokens_of(submit(second, LONG)))
        assert together == [expected[LONG.seed]] * 2

        stream = submit(first, LONG)
        begun = [event.token_id for _, event in await anext(stream)]
        stopped = worker_of(first)
        stopped.suspend()
        assert await tokens_of(submit(second, LONG)) == expected[LONG.seed]
        stopped.kill()
        await until(lambda: first.state == "restarting")
        assert second.state == "loaded"
        assert begun + await tokens_of(stream) == expected[LONG.seed]
        assert [engine.replicas[0].restarts for engine in (first, second)] == [1, 0]
        assert [(engine.loads, engine.evictions) for engine in (first, second)] == [(1, 0), (1, 0)]

    run_with(check, EngineOptions(memory_gb=0.1, worker_timeout=100), first=tiny_model, second=tiny_model)


def test_models_that_do_not_fit_together_load_on_demand(tiny_model, expected, monkeypatch):
    monkeypatch.setattr(residency, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(residency, "_PATIENCE_LOADS", 0)

    async def check(first, second):
        assert [first.state, second.state] == ["loaded", "unloaded"]
        assert second.healthy
        busy = worker_of(first)
        busy.suspend()
        stream = submit(first, LONG)

        cancelled = submit(second, SHORT)
        cancelled.cancel()
        assert [event.finish_reason for event in await events_of(cancelled)] == ["cancelled"]

        waiting = submit(second, SHORT)
        await asyncio.sleep(0.01)
        later = submit(first, SHORT)
        assert (first.pending, second.pending, second.state) == (1, 1, "unloaded")
        busy.resume()
        assert await tokens_of(stream) == expected[LONG.seed]
        assert await tokens_of(waiting) == expected[SHORT.seed]
        assert not busy.is_running() and later.unfinished
        assert await tokens_of(later) == expected[SHORT.seed]
        assert [first.state, second.state] == ["loaded", "unloaded"]
        assert [(engine.loads, engine.evictions) for engine in (first, second)] == [(2, 1), (2, 1)]
        assert first.replicas[0].total("steps") == 408 and not first.replicas[0].restarts
        first.unload()
        assert first.state == "unloaded"

    run_with(check, room_for_one(tiny_model), first=tiny_model, second=tiny_model)


@pytest.mark.slow
def test_a_drafter_is_within_its_models_part_and_an_encoder_takes_only_its_weights(
    tiny_model, tmp_path, expected
):
    drafting = EngineOptions(memory_gb=0.02, draft_model=str(tiny_model))
    embedder = write_embedder(tmp_path / "embedder")
    models = {"chat": (str(tiny_model), drafting), "embedder": (str(embedder), EngineOptions(memory_gb=0.02))}

    async def run():
        async with started(models) as (chat, encoder):
            assert 0 < encoder.memory_bytes <= footprint_of(encoder.folder, encoder.options).weights
            assert 0.015e9 < chat.memory_bytes + encoder.memory_bytes <= 0.02e9
            assert await tokens_of(submit(chat, LONG)) == expected[LONG.seed]
            assert chat.replicas[0].total("accepted_drafts")

    asyncio.run(run())


@pytest.mark.slow
def test_a_failed_reload_fails_only_its_own_requests_and_is_tried_again(
    tiny_model, tmp_path, expected, monkeypatch
):
    monkeypatch.setattr(client, "_MAX_FAILED_RESTARTS", 1)
    folder = shutil.copytree(tiny_model, tmp_path / "model")

    async def check(first, second):
        tiny.write_model(folder, edit=lambda weights: weights["model.norm.weight"].fill(2))
        (event,) = await events_of(submit(second, SHORT))
        assert event.finish_reason == "error"
        assert "cannot be loaded again: the model's files have changed" in event.stop_reason
        assert second.state == "failed" and not second.healthy
        with pytest.raises(UnavailableError, match="files have changed"):
            await second.load()

        assert await tokens_of(submit(first, SHORT)) == expected[SHORT.seed]
        tiny.write_model(folder)
        await second.load()
        assert [first.state, second.state] == ["unloaded", "loaded"]
        assert await tokens_of(submit(second, SHORT)) == expected[SHORT.seed]

    run_with(check, room_for_one(tiny_model), first=tiny_model, second=folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replicas": 2}, "--replicas works with only one model"),
        ({"ray_address": "127.0.0.1:1"}, "--ray-address works with only one model"),
        ({"device": "cuda"}, "--device cuda works with only one model"),
        ({"memory_gb": 0.001}, r"first: .* budget of 0.001 GB: its weights need about 0.00\d+ GB"),
        ({"memory_gb": 0.01, "kv_cache_tokens": 10**6}, "its cache at least 0.* lower .*--kv-cache-tokens"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_worker_starts(tiny_model, options, cause):
    with pytest.raises(SetupError, match=cause):
        run_with(None, EngineOptions(**options), first=tiny_model, second=tiny_model)


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_a_model_has_its_context_within_the_estimate_of_its_memory(model, request):
    folder = request.getfixturevalue(model)
    limit = footprint_of(locate(str(folder)), EngineOptions()).useful
    engine = LLM(folder, memory_gb=limit / 1e9)._engine
    assert engine.info.max_model_len == LLM(folder)._engine.info.max_model_len
    assert limit / 2 < sum(pool.nbytes for pool in engine.program.pools) < limit
