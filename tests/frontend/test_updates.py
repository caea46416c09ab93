"""Updates through the Python API."""

import asyncio
import gc
import random
import shutil
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch

from elinvar import LLM, AsyncLLM, SamplingParams, SetupError, UnavailableError, system
from elinvar.frontend.updates import snapshot
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.engine.test_invariance import CONTEXT, random_options, random_workload
from tests.support import adapters, families, tiny
from tests.support.gguf_files import write_gguf
from tests.support.heads import write_with_head

PARAMS = SamplingParams(seed=0, max_tokens=30, logprobs=0, ignore_eos=True)
PROMPT = [7] * 70


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return adapters.write_other_weights(tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return adapters.write_tiny(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """Where snapshots go. None may be left."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob(".elinvar-weights-*"))


def answer(llm, adapter=None):
    (output,) = llm.generate(PROMPT, PARAMS, adapter=adapter)
    return output.fingerprint, output


def logprobs(events):
    return [event.logprob for event in events]


@pytest.mark.parametrize("seed", range(4))
def test_neighbours_on_other_adapters_and_weights_change_no_bit(tmp_path, seed):
    """Streams begin between updates, and then take turns, with preemption, drafts and recurrent state."""
    rng = random.Random(seed)
    family = "qwen3_5_text" if seed % 2 else "llama"
    network = families.network(family, max_position_embeddings=4096)
    models = [families.save(network, tmp_path / "first")]
    next(network.model.layers[0].mlp.parameters()).data *= 1.5
    models.append(families.save(network, tmp_path / "second"))
    adapted = adapters.with_peft(network, target_modules="all-linear")
    options = {"quantization": rng.choice(["none", "int8"]), "max_model_len": CONTEXT, "lora_modules": {}}
    for name in "ab":
        options["lora_modules"][name] = adapters.save(adapted, tmp_path / name)
        tiny.edit_json(tmp_path / name / "adapter_config.json", lora_alpha=ord(name) % 7)
    plain = {"max_tokens": 12, "regex": None, "json_schema": None}
    workload = [(prompt, replace(params, **plain)) for prompt, params in random_workload(rng, 12)]
    references = [LLM(model, **options, enable_prefix_caching=False) for model in models]

    def by_sample(events):
        return sorted(
            ((each.index, each.token_id, each.logprob) for each in events), key=lambda each: each[0]
        )

    llm = LLM(models[0], **options | random_options(rng))
    streams = []
    for index, (prompt, params) in enumerate(workload):
        name = rng.choice(["a", "b", None])
        if index and index % 4 == 0:
            llm.update_weights(models[index // 4 % 2])
        stream = llm.stream(prompt, params, adapter=name)
        streams.append(
            (stream, [next(stream)], references[index // 4 % 2].stream(prompt, params, adapter=name))
        )
    for stream, begun, alone in streams:
        assert by_sample([*begun, *stream]) == by_sample(alone)
    assert len(llm._client._catalog.items) == 3


def test_updated_weights_are_those_of_a_fresh_start(tiny_model, other, adapter, tmp_path):
    options = {"quantization": "int8", "lora_modules": {"a": adapter}}
    fresh = LLM(other, **options)
    tensors = load_torch(other / "model.safetensors")
    shards = tmp_path / "shards"
    shards.mkdir()
    arrays = load_file(other / "model.safetensors")
    files = {name: f"model-0000{index % 2}-of-00002.safetensors" for index, name in enumerate(arrays)}
    for file in set(files.values()):
        save_file({name: arrays[name] for name in arrays if files[name] == file}, shards / file)
    tiny.edit_json(shards / "model.safetensors.index.json", weight_map=files)
    convert_model(str(other), tmp_path / "converted", EngineOptions(quantization="int8"))
    parameters = ((name, torch.nn.Parameter(each)) for name, each in tensors.items())

    llm = LLM(tiny_model, **options)
    first = answer(llm)
    for source in (other, shards, tmp_path / "converted", arrays, parameters):
        llm.update_weights(source)
        assert answer(llm) == answer(fresh) and answer(llm, "a") == answer(fresh, "a")
        llm.update_weights(str(tiny_model))
        assert answer(llm) == first and first[1].num_cached_tokens == 0


def test_a_gguf_model_takes_a_gguf_file(tmp_path, monkeypatch):
    settings = {"dtype": np.float32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    folders = [adapters.write_other_weights(tmp_path / str(factor), factor, **settings) for factor in (1, 2)]
    first, second = (write_gguf(folder, folder / "model.gguf") for folder in folders)
    llm = LLM(first)
    llm.update_weights(second)
    assert answer(llm) == answer(LLM(second))
    with pytest.raises(SetupError, match="must be that too"):
        llm.update_weights(folders[0])
    monkeypatch.setattr(tiny, "TEMPLATE", "one")
    third = write_gguf(folders[0], tmp_path / "third.gguf")
    with pytest.raises(SetupError, match="another chat template"):
        llm.update_weights(third)


def cut(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


DIVERGED = [(np.nan, ml_dtypes.bfloat16), (-np.inf, np.float16), (np.inf, np.float32), (-np.nan, np.float32)]


def diverged(value, dtype):
    return lambda folder: tiny.write_model(
        folder, dtype, lambda weights: weights["model.layers.1.mlp.up_proj.weight"].put(7, value)
    )


def without_config(**changes):
    return lambda folder: (tiny.write_model(folder, **changes) / "config.json").unlink()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (cut, "broken/model.safetensors is cut off"),
        (lambda folder: (folder / "model.safetensors").unlink(), "broken/model.safetensors is missing"),
        (
            lambda folder: tiny.write_model(folder, intermediate_size=90),
            "its intermediate_size is 90, not 101",
        ),
        (lambda folder: tiny.write_model(folder, num_hidden_layers=3), "it has 3 layers, not 2"),
        (lambda folder: tiny.write_model(folder, rope_theta=5.0), "another model"),
        *((diverged(value, dtype), "up_proj.weight in .* not finite") for value, dtype in DIVERGED),
        (without_config(intermediate_size=90), r"broken has shape \(90, 76\)"),
        (without_config(num_hidden_layers=1), "lack the tensor model.layers.1"),
        (lambda folder: (adapters.write_tiny(folder) / "model.safetensors").unlink(), "is a LoRA adapter"),
    ],
)
def test_an_update_that_fails_changes_nothing(tiny_model, other, tmp_path, damage, words):
    llm = LLM(tiny_model)
    before = answer(llm)
    damage(shutil.copytree(other, tmp_path / "broken"))
    with pytest.raises(SetupError, match=words):
        llm.update_weights(tmp_path / "broken")
    after = answer(llm)
    assert after == before and after[1].num_cached_tokens == 64


def test_too_little_memory_and_a_file_that_is_being_written(
    tiny_model, other, adapter, tmp_path, monkeypatch
):
    llm = LLM(tiny_model)
    before = answer(llm)
    with monkeypatch.context() as patch:
        patch.setattr(system, "available_memory", lambda: 1000)
        with pytest.raises(SetupError, match="GB of memory"):
            llm.update_weights(other)
    with monkeypatch.context() as patch:
        patch.setattr("elinvar.backend.cpu.memory.reserve", lambda size: np.empty(2**60, np.uint8))
        for update in (lambda: llm.update_weights(other), lambda: llm.load_lora_adapter("a", adapter)):
            with pytest.raises(SetupError, match="too little memory"):
                update()

    folder = shutil.copytree(other, tmp_path / "written")
    link = snapshot.Snapshot.link
    monkeypatch.setattr(
        snapshot.Snapshot, "link", lambda *given: (link(*given), adapters.write_other_weights(folder, 3))
    )
    with pytest.raises(SetupError, match="changed while it was being read"):
        llm.update_weights(folder)
    assert answer(llm) == before and not llm.adapters


def test_what_is_replaced_is_freed_without_the_collector_and_its_cache_with_it(tiny_model, other, adapter):
    """A worker freezes the collector once it has started."""
    llm = LLM(tiny_model, lora_modules={"a": adapter})
    program = llm._engine.program
    first_weights = weakref.ref(
        llm._client.updater._variants.runner.model.weights.matrices["lm_head.weight"].data.base
    )
    (group,) = llm._engine._scheduler.cache._groups
    gc.collect()
    gc.disable()
    try:
        stream = llm.stream(PROMPT, PARAMS, adapter="a")
        next(stream)
        llm.unload_lora_adapter("a")
        llm.update_weights(other)
        assert first_weights() is not None and len(program._adapters) == 1
        list(stream)
        assert first_weights() is None and not program._adapters
    finally:
        gc.enable()
    answer(llm)
    for seed in range(20):
        llm.load_lora_adapter("a", adapters.tiny_tensors(seed), config=adapters.CONFIG, replace=True)
        answer(llm, "a")
    assert group.pool._touched <= 8 and answer(llm)[1].num_cached_tokens == 64
    llm.reset_prefix_cache()
    assert answer(llm)[1].num_cached_tokens == 0


def test_the_disk_has_no_prefix_of_other_weights(tiny_model, other, adapter, tmp_path):
    from tests.engine.test_disk_cache import written

    options = {"prefix_cache_dir": tmp_path, "lora_modules": {"a": adapter}}
    llm = LLM(tiny_model, **options)
    llm.generate([7] * 300, PARAMS, adapter="a")
    llm.update_weights(other)
    llm.generate([7] * 300, PARAMS)
    written(llm)
    later = LLM(tiny_model, **options)
    cached = [later.generate([7] * 300, PARAMS, adapter=name)[0].num_cached_tokens for name in (None, "a")]
    assert cached == [0, 288]


@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
def test_a_pause_holds_other_threads(tiny_model, tiny_llm, other, mode):
    llm = LLM(tiny_model, max_num_seqs=2)
    stream = llm.stream(PROMPT, PARAMS)
    events = [next(stream)]
    # More than the engine is given at once.
    many = llm._client.run(llm._input_processor.completions([PROMPT] * 9, PARAMS))
    next(many)
    llm.pause(mode)
    if mode != "keep":
        endings = [event.finish_reason for _, event in many if event.finish_reason]
        assert endings == ["cancelled" if mode == "abort" else "length"] * 9
    assert llm._engine.busy == (mode == "keep")
    with pytest.raises(UnavailableError, match="call resume first"):
        answer(llm)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(answer, llm)
        llm.update_weights(other)
        assert not waiting.done()
        llm.resume()
        assert waiting.result() == answer(LLM(other))
    events += stream
    if mode == "abort":
        assert events[-1].finish_reason == "cancelled"
    else:
        assert logprobs(events) == answer(tiny_llm)[1].outputs[0].logprobs


def test_async_llm_takes_tensors_and_keeps_them_for_a_new_worker(tiny_model, other, adapter):
    fresh = LLM(other, lora_modules={"a": adapter})

    async def run():
        async with AsyncLLM(tiny_model) as llm:
            await llm.pause()
            waiting = asyncio.create_task(llm.generate([PROMPT] * 2, PARAMS, adapter=["a", None]))
            await llm.load_lora_adapter("a", adapters.tiny_tensors(), config=adapters.CONFIG)
            await llm.update_weights(load_torch(other / "model.safetensors"))
            assert not waiting.done()
            (replica,) = llm._engine.replicas
            psutil.Process(replica._worker._process.pid).kill()
            await llm.resume()
            assert [(each.fingerprint, each) for each in await waiting] == [answer(fresh, "a"), answer(fresh)]
            assert (llm.fingerprint, llm.adapters) == (fresh.fingerprint, fresh.adapters)
            await llm.reset_prefix_cache()
            assert not (await llm.generate(PROMPT, PARAMS))[0].num_cached_tokens
            await llm.unload_lora_adapter("a")
            assert not llm.adapters

    asyncio.run(run())


def test_a_new_worker_goes_without_the_head_that_the_trainer_did_not_save(tmp_path):
    with_head, _ = write_with_head(tmp_path / "first", "qwen3_5_text")
    without_head = families.write_family(tmp_path / "second", "qwen3_5_text")

    async def run():
        async with AsyncLLM(with_head, speculate="mtp") as llm:
            await llm.update_weights(without_head)
            before = await llm.generate(PROMPT, PARAMS)
            psutil.Process(llm._engine.replicas[0]._worker._process.pid).kill()
            assert await llm.generate(PROMPT, PARAMS) == before == LLM(without_head).generate(PROMPT, PARAMS)

    asyncio.run(run())


def test_a_snapshot_that_a_killed_process_left_is_removed(scratch, monkeypatch):
    monkeypatch.setattr(snapshot, "_LEAST_AGE_SECONDS", -1)
    live = snapshot.Snapshot(None)
    left = shutil.copytree(live.path, scratch / ".elinvar-weights-left")
    snapshot.Snapshot(None)
    assert live.path.exists() and not left.exists()
    live.remove()
