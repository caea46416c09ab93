"""Which models leave memory for which, without workers."""

import asyncio
import random
import types

import pytest

from elinvar.frontend import residency
from elinvar.frontend.residency import Residency


class Model:
    load_seconds = 0

    def __init__(self, size, is_resident=True, running=0):
        self.memory_bytes = size
        self.is_resident = is_resident
        self.running = running
        self.held = 0
        self.last_used = 0
        self.is_holding = False

    is_busy = property(lambda self: self.running > 0)
    is_wanted = property(lambda self: self.held > 0)

    def submit(self):
        self.held += 1
        if self.is_resident and not self.is_holding:
            self.hold(False)

    def hold(self, is_held):
        self.is_holding = is_held
        if not is_held:
            self.running += self.held
            self.held = 0

    def evict(self):
        assert not self.running
        self.is_resident = False

    def reload(self, wait_for_room):
        self.is_resident = True
        self.hold(False)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(residency, "_PATIENCE_SECONDS", 0)


def settle(policy):
    async def change():
        policy.on_change()
        await asyncio.sleep(0)

    asyncio.run(change())


def wanted(size):
    model = Model(size, is_resident=False)
    model.submit()
    return model


def residents(models):
    return [int(model.is_resident) for model in models]


def test_the_least_recently_used_idle_model_leaves_and_none_that_need_not():
    models = [Model(30, running=1), Model(5), Model(30), Model(30), wanted(30)]
    for model, last_used in zip(models, [0, 1, 3, 2], strict=False):
        model.last_used = last_used
    settle(Residency(95, models))
    assert residents(models) == [1, 1, 1, 0, 1]


def test_a_busy_model_takes_new_requests_for_a_while():
    busy, waiting = models = [Model(60, running=1), wanted(60)]
    settle(Residency(100, models))
    busy.submit()
    assert busy.running == 2 and not waiting.is_resident


def test_a_model_gets_time_to_serve_after_loading_and_stays_between_one_request_and_the_next(monkeypatch):
    clock = types.SimpleNamespace(now=100)
    monkeypatch.setattr(residency, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    first, _ = models = [wanted(60), wanted(60)]
    first.load_seconds = 10
    policy = Residency(100, models)
    settle(policy)
    first.running = 0
    first.last_used = clock.now = 111
    settle(policy)
    assert residents(models) == [1, 0] and not first.is_holding
    clock.now += 0.5
    settle(policy)
    assert residents(models) == [0, 1]


def test_a_model_that_never_rests_is_drained_and_comes_back(impatient):
    busy, waiting = models = [Model(60, running=1), wanted(60)]
    policy = Residency(100, models)
    settle(policy)
    busy.submit()
    assert (busy.running, busy.held, residents(models)) == (1, 1, [1, 0])
    busy.running = 0
    settle(policy)
    assert (waiting.running, residents(models)) == (1, [0, 1])
    waiting.running = 0
    settle(policy)
    assert (busy.running, residents(models)) == (1, [1, 0])


def test_draining_ends_when_the_request_that_waited_is_cancelled(impatient):
    busy, waiting = models = [Model(60, running=1), wanted(60)]
    policy = Residency(100, models)
    settle(policy)
    busy.submit()
    waiting.held = 0
    settle(policy)
    assert (busy.running, residents(models)) == (2, [1, 0])


def test_a_later_model_passes_only_in_memory_that_an_earlier_one_will_not_need(impatient):
    models = [Model(60, running=1), wanted(80), wanted(30), wanted(20)]
    settle(Residency(100, models))
    assert residents(models) == [1, 0, 0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_under_endless_requests_the_budget_holds_and_nobody_starves(impatient, seed):
    rng = random.Random(seed)
    models = [Model(rng.randint(5, 100), is_resident=False) for _ in range(6)]
    policy = Residency(100, models)
    waited = dict.fromkeys(models, 0)

    async def run():
        for step in range(1000):
            for model in models:
                # Each request lasts a step, and the next one comes before it ends.
                ending = model.running
                if rng.random() < 0.8:
                    model.submit()
                    model.last_used = step
                model.running -= ending
            policy.on_change()
            await asyncio.sleep(0)
            assert sum(model.memory_bytes for model in models if model.is_resident) <= 100
            for model in models:
                waited[model] = waited[model] + 1 if model.held and not model.running else 0
            assert max(waited.values()) <= 3 * len(models)

    asyncio.run(run())
