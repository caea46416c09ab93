"""How one memory budget is divided among models."""

import itertools
import math
import random

import pytest

from elinvar import SetupError
from elinvar.frontend import budget
from elinvar.frontend.budget import Budget
from elinvar.request.options import EngineOptions
from elinvar.worker.footprint import Footprint


def chat(weights, cache=10):
    return Footprint(weights, 1, cache, math.inf)


def encoder(weights):
    return Footprint(weights, 0, 0, 0)


def test_what_is_spare_goes_in_equal_parts_to_those_that_have_a_use_for_it():
    pooling_decoder = Footprint(50, 1, 10, 15)
    parts = Budget(1000).divide([chat(300), encoder(25), chat(100), pooling_decoder])
    assert parts == [310 + 245, 25, 110 + 245, 65]


def test_models_that_take_turns_each_get_what_the_embedder_leaves():
    assert Budget(1000).divide([chat(600), chat(700), encoder(50)]) == [950, 950, 50]


def test_a_model_gets_the_whole_budget_where_its_cache_cannot_be_useful():
    assert Budget(100).divide([chat(95), encoder(20)]) == [100, 20]


@pytest.mark.parametrize("seed", range(4))
def test_larger_caches_never_part_models_that_fit_together(seed):
    rng = random.Random(seed)
    for _ in range(100):
        whole = Budget(1000, rng.choice([0.5, 1]))
        models = [rng.choice([chat, encoder])(rng.randint(1, rng.choice([200, 900]))) for _ in range(5)]
        parts = whole.divide(models)
        assert all(model.useful <= part <= 1000 for model, part in zip(models, parts, strict=True))
        first_ones = whole.fill([model.useful for model in models], range(5))
        for group in [*itertools.combinations(range(5), 2), first_ones]:
            if sum(models[index].useful for index in group) <= 1000:
                assert sum(parts[index] for index in group) <= 1000


def test_the_budget_stays_within_the_free_memory(monkeypatch, caplog):
    monkeypatch.setattr(budget, "available_memory", lambda: 10**10)
    assert Budget.within(None) == Budget(9 * 10**9, 0.5)
    assert Budget.within(10**9) == Budget(10**9)
    assert not caplog.text
    assert Budget.within(10**11) == Budget(10**10)
    assert "Only 10.0 GB of memory is free" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_gb": 0}, "above 0, not 0"),
        ({"memory_gb": math.nan}, "above 0, not nan"),
        ({"memory_gb": "4"}, "above 0, not '4'"),
        ({"memory_gb": 4, "device": "cuda"}, "does not work with --device cuda"),
        ({"memory_gb": 4, "replicas": 2}, "does not work with --replicas"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(options, cause):
    with pytest.raises(SetupError, match=f"--memory-gb .*{cause}"):
        EngineOptions(**options)
