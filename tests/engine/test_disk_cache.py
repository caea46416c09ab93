"""Nothing is read twice: finished conversations stay in memory, and with a folder outlive the process."""

import errno
import logging
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from elinvar import LLM, SamplingParams, SetupError
from elinvar.engine.cache.disk_store import DiskStore
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload
from tests.support import families, tiny
from tests.support.server import serving, wait_until

PARAMS = SamplingParams(seed=0, max_tokens=10, ignore_eos=True, logprobs=1)
SAMPLE = Path(__file__).with_name("prefix-cache-format-1")


@pytest.fixture(scope="module")
def models(tiny_model, hybrid_model, tmp_path_factory):
    def written(family, **changes):
        return families.write_family(
            tmp_path_factory.mktemp(family), family, max_position_embeddings=4096, **changes
        )

    return {
        "attention": tiny_model,
        "hybrid": hybrid_model,
        "windows": written("gemma3_text"),
        "windows and state": written("lfm3"),
        "state alone": written("granitemoehybrid", layer_types=["mamba"] * 3),
    }


KINDS = ["attention", "hybrid", "windows", "windows and state", "state alone"]


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, tiny.TOKENS, count).tolist()


def written(llm):
    """Waits for the writer's thread."""
    llm._engine._scheduler.cache._writer._thread.submit(int).result()


def answer(llm, prompt):
    """The output, and how much of the prompt was cached."""
    before = llm._engine.stats.cached_tokens
    (output,) = llm.generate(prompt, PARAMS, progress=False)
    if llm._options.prefix_cache_dir:
        written(llm)
    return output, llm._engine.stats.cached_tokens - before


def take_turns(llm, histories, plain=None):
    """Returns the share of the prompts that was reused."""
    cached = total = 0
    for user, history in enumerate(histories):
        history += tokens([user, len(history)], 20)
        output, count = answer(llm, history)
        assert plain is None or output == answer(plain, history)[0]
        cached += count
        total += len(history)
        history += output.outputs[0].token_ids
    return cached / total


def files(folder):
    return sorted(path for path in folder.glob("*/*/*/*"))


@pytest.mark.parametrize("kind", KINDS)
def test_twelve_users_reuse_their_turns_in_memory_and_after_a_restart(kind, models, tmp_path):
    histories = [tokens(user, 800) for user in range(12)]
    options = {"max_model_len": 1024}
    plain = LLM(models[kind], **options)
    take_turns(plain, histories)
    assert take_turns(plain, histories) > 0.9

    take_turns(LLM(models[kind], **options, prefix_cache_dir=tmp_path), histories)
    restarted = LLM(models[kind], **options, prefix_cache_dir=tmp_path)
    assert take_turns(restarted, histories, plain) > 0.9
    assert restarted._engine.stats.restored_tokens > 12 * 800


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_they_outlive_eviction(kind, models, tmp_path):
    histories = [tokens(user, 800) for user in range(4)]
    llm = LLM(
        models[kind], max_model_len=1024, kv_cache_tokens=1024, state_snapshots=4, prefix_cache_dir=tmp_path
    )
    take_turns(llm, histories)
    assert take_turns(llm, histories, LLM(models[kind])) > 0.9


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("kind", ["attention", "hybrid", "windows"])
def test_requests_that_arrive_together_compute_their_prefix_once(kind, restarts, models, tmp_path):
    prompts = [tokens(0, 1024) + tokens(user, 20) for user in range(1, 13)]
    options = {"prefix_cache_dir": tmp_path} if restarts else {}
    for expected in (11, 12) if restarts else (11,):
        llm = LLM(models[kind], **options)
        llm.generate(prompts, PARAMS)
        assert llm._engine.stats.cached_tokens >= expected * 1024
        if restarts:
            written(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "hybrid", "windows and state"])
def test_any_workload_answers_as_it_does_alone(kind, models, tmp_path):
    rng = random.Random(kind)
    recipe = {"max_model_len": CONTEXT, "attention": "int8"}
    workload = random_workload(rng, 10)
    expected = alone(models[kind], recipe, workload)
    restored = 0
    for _ in range(4):
        options = random_options(rng) | {"enable_prefix_caching": True, "speculate": "ngram", "threads": 1}
        llm = LLM(models[kind], **recipe, **options, prefix_cache_dir=tmp_path)
        assert llm.generate(*zip(*workload, strict=True)) == expected, options
        assert llm._engine.stats.used_blocks == 0
        written(llm)
        restored += llm._engine.stats.restored_tokens
    assert restored


def cut(path, other):
    os.truncate(path, path.stat().st_size - 1)


def altered(path, other):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def piped(path, other):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "cut": cut,
    "altered": altered,
    "empty": lambda path, other: path.write_bytes(b""),
    "extended": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "another block's": lambda path, other: shutil.copy(other, path),
    "a pipe": piped,
    "gone": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_a_damaged_file_is_a_miss_and_is_written_again(kind, damage, models, tmp_path):
    def restart():
        return answer(LLM(models[kind], prefix_cache_dir=tmp_path), tokens(0, 200))

    expected, _ = restart()
    whole = restart()[1]
    stored = [path for path in files(tmp_path) if path.parent.name == ("state" if kind == "hybrid" else "kv")]
    spare = shutil.copy(stored[0], tmp_path / "spare")
    for path in stored[1:] if damage == "another block's" else stored:
        DAMAGE[damage](path, spare)
    output, cached = restart()
    assert output == expected
    assert cached < whole or (kind, damage) == ("hybrid", "another block's")
    for _ in range(len(stored)):  # Each start finds at least the first bad file.
        output, cached = restart()
        assert output == expected
        if cached == whole:
            break
    assert cached == whole >= 192


def test_other_weights_recipes_and_salts_find_nothing_even_under_the_same_names(tiny_model, tmp_path):
    folder = tmp_path / "cache"
    prompt = tokens(0, 200)
    answer(LLM(tiny_model, prefix_cache_dir=folder), prompt)
    (first,) = folder.glob("*/*/")
    other = tiny.write_model(tmp_path / "other", edit=lambda weights: weights["lm_head.weight"].__imul__(2))
    for model, options in [
        (other, {}),
        (tiny_model, {"quantization": "int8"}),
        (tiny_model, {"attention": "int8"}),
    ]:
        known = set(folder.glob("*/*/"))
        expected = answer(LLM(model, **options), prompt)
        assert answer(LLM(model, **options, prefix_cache_dir=folder), prompt) == expected
        (own,) = set(folder.glob("*/*/")) - known
        shutil.copytree(first, own, dirs_exist_ok=True)
        assert answer(LLM(model, **options, prefix_cache_dir=folder), prompt) == expected
    salted = LLM(tiny_model, prefix_cache_dir=folder)
    salted.generate(prompt, SamplingParams(max_tokens=1, cache_salt="mine"))
    assert salted._engine.stats.cached_tokens == 0


def test_two_engines_share_a_folder_within_its_bound_and_it_keeps_the_latest(tiny_model, tmp_path):
    options = {"prefix_cache_dir": tmp_path, "prefix_cache_dir_gb": 0.001, "threads": 1}
    engines = [LLM(tiny_model, **options) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(
                lambda side: [answer(engines[side], tokens([side, n], 300)) for n in range(8)], (0, 1)
            )
        )
    assert 0.8e6 < sum(path.stat().st_blocks * 512 for path in files(tmp_path)) <= 1e6
    output, _ = answer(engines[0], tokens(7, 300))
    assert answer(engines[1], tokens(7, 300)) == (output, 288)
    # Of a prefix that is too long for it, the head stays.
    answer(engines[0], tokens(8, 1000))
    answer(engines[0], tokens(9, 1000))
    assert 0 < answer(engines[1], tokens(8, 1000))[1] < 992


def test_only_its_owner_can_read_it(tiny_model, tmp_path):
    (tmp_path / "elinvar-prefixes").mkdir(mode=0o755)
    before = os.umask(0)
    try:
        answer(LLM(tiny_model, prefix_cache_dir=tmp_path), tokens(0, 100))
    finally:
        os.umask(before)
    assert files(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_full_disk_only_stops_the_writing(tiny_model, tiny_llm, tmp_path, monkeypatch, caplog):
    def fill_up(path, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    answer(LLM(tiny_model, prefix_cache_dir=tmp_path), tokens(0, 100))
    before = sorted(tmp_path.rglob("*"))
    llm = LLM(tiny_model, prefix_cache_dir=tmp_path)
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(Path, "replace", fill_up)
        assert answer(llm, tokens(0, 300)) == (answer(tiny_llm, tokens(0, 300))[0], 96)
    assert caplog.text.count("No space left on device") == 1
    assert sorted(tmp_path.rglob("*")) == before
    answer(llm, tokens(0, 300))
    assert answer(LLM(tiny_model, prefix_cache_dir=tmp_path), tokens(0, 300))[1] == 288


def test_the_folder_may_be_deleted_at_any_time(tiny_model, tmp_path):
    llm = LLM(tiny_model, prefix_cache_dir=tmp_path / "cache")
    answer(llm, tokens(0, 100))
    shutil.rmtree(tmp_path / "cache")
    answer(llm, tokens(1, 100))
    assert answer(LLM(tiny_model, prefix_cache_dir=tmp_path / "cache"), tokens(1, 100))[1] == 96


def test_a_server_finds_what_one_that_was_killed_had_read(hybrid_model, tmp_path):
    body = {"prompt": tokens(0, 500), "max_tokens": 5, "seed": 1, "logprobs": 1}
    with serving(hybrid_model, "--prefix-cache-dir", tmp_path) as server:
        first = server.complete(**body)
        # The snapshot, and each block before it.
        wait_until(lambda: list(tmp_path.glob("*/*/state/*")) and len(list(tmp_path.glob("*/*/kv/*"))) >= 16)
        server.process.kill()
    with serving(hybrid_model, "--prefix-cache-dir", tmp_path) as server:
        second = server.complete(**body)
        assert server.metrics()["elinvar_restored_tokens_total"] >= 480
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 480
    assert second["choices"] == first["choices"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"prefix_cache_dir": "/dev/null/cache"},
            "--prefix-cache-dir /dev/null/cache cannot be used: Not a directory",
        ),
        ({"prefix_cache_dir": ""}, "must name a folder"),
        ({"prefix_cache_dir": "cache", "enable_prefix_caching": False}, "needs the prefix cache"),
        ({"prefix_cache_dir_gb": 0}, "--prefix-cache-dir-gb must be a number above 0"),
    ],
)
def test_bad_settings_are_named(tiny_model, options, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny_model, **options)


def test_a_link_is_not_followed(tmp_path):
    (tmp_path / "elinvar-prefixes").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="is a link"):
        DiskStore(tmp_path, "", 1)


def test_a_folder_of_format_version_1_is_read(tiny_model, tiny_llm, tmp_path):
    llm = LLM(tiny_model, prefix_cache_dir=shutil.copytree(SAMPLE, tmp_path / "cache"))
    prompt = list(range(3, 43))
    assert answer(llm, prompt) == (answer(tiny_llm, prompt)[0], 32)
