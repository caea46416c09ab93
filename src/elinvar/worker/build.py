"""Loads a model, sizes the KV cache, and puts an engine together."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from elinvar.backend.base import AsyncProgram, Program
from elinvar.backend.cpu.program import CpuProgram
from elinvar.backend.devices import has_gpu_driver
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.base import BaseEngine
from elinvar.engine.cache.disk_store import DiskStore
from elinvar.engine.cache.sizing import CachePlan, plan_cache
from elinvar.engine.encoder_engine import EncoderEngine
from elinvar.engine.engine import Engine
from elinvar.engine.jobs.factory import JobFactory
from elinvar.engine.jobs.sample_state import Vocabulary
from elinvar.engine.passes import OverlappedPasses
from elinvar.engine.scheduling.pacer import Pacer
from elinvar.engine.scheduling.proposer import Proposer
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.loading.loader import read_model
from elinvar.model.pooler import Model, Pooler
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import Fingerprint
from elinvar.request.options import EngineOptions, flag
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.description import describe_engine, native_formats
from elinvar.worker.drafting import Drafting
from elinvar.worker.runner import LocalRunner, Runner, RunnerInfo
from elinvar.worker.variants import Variants

_log = logging.getLogger(__name__)

# Attention multiplies floats, which is about this much slower than a quantized linear layer.
_ATTENTION_SLOWNESS = 3
# A position beyond any context.
_NEVER = 1e9


class Built(NamedTuple):
    engine: BaseEngine
    variants: Variants


def build_engine(folder: ModelFolder, options: EngineOptions, load: Callable[[], Runner]) -> Built:
    """`load` is called once the quick checks have passed."""
    model = read_model(folder, options.max_model_len, options.task)
    if options.device is None and has_gpu_driver():
        _log.warning("This machine has an NVIDIA GPU; --device cuda uses it, with the [cuda] extra")
    load = functools.cache(load)
    if isinstance(model, Pooler):
        engine = _build_for_pooling(folder, options, model, load)
    else:
        engine = _build_for_generating(folder, options, model, load)
    return Built(engine, Variants(load(), folder, model, options, engine.info))


def _build_for_generating(
    folder: ModelFolder, options: EngineOptions, decoder: Decoder, load: Callable[[], Runner]
) -> Engine:
    if (options.max_model_len or 0) > decoder.max_positions:
        raise SetupError(
            f"--max-model-len is {options.max_model_len}, but the model's limit is {decoder.max_positions}"
        )
    tokenizer = Tokenizer(folder)
    drafting = Drafting(folder, decoder, tokenizer, options)

    runner = load()
    proposer = drafting.load(runner)
    loaded = runner.info()
    if loaded.description != decoder.describe():
        raise SetupError("the shards have another config.json; give every machine the same files")
    memories = [
        memory._replace(free_bytes=memory.free_bytes - drafting.cache_bytes) for memory in loaded.memories
    ]
    cache = plan_cache(decoder.caches, decoder.max_positions, options, memories)
    program = runner.compile(cache.blocks)
    info = describe_engine(folder, options, decoder, tokenizer, loaded, cache)
    scheduler = _scheduler(options, decoder, loaded, cache, program, info, proposer)
    vocabulary = Vocabulary.of(tokenizer, decoder.vocab_size, cache.context)
    factory = JobFactory(vocabulary, scheduler, options.enable_prefix_caching)
    # The model's own head reads each step's hidden rows, which a pass that ran ahead would replace.
    if isinstance(program, AsyncProgram) and options.speculate != "mtp":
        return Engine(program, scheduler, factory, info, OverlappedPasses(program, scheduler))
    return Engine(program, scheduler, factory, info)


def _build_for_pooling(
    folder: ModelFolder, options: EngineOptions, pooler: Pooler, load: Callable[[], Runner]
) -> BaseEngine:
    tokenizer = Tokenizer(folder)
    runner = load()
    assert isinstance(runner, LocalRunner), "a pooler refuses to be split"
    loaded = runner.info()
    context = pooler.settings.max_length
    if pooler.is_causal:
        sized = replace(options, max_model_len=context) if options.max_model_len else options
        cache = plan_cache(pooler.caches, context, sized, loaded.memories, is_pooling=True)
    else:
        cache = CachePlan([], [], context)
        _warn_of_cache_flags(options)
    program = runner.compile(cache.blocks)
    info = describe_engine(folder, options, pooler, tokenizer, loaded, cache)
    if not pooler.is_causal:
        for_long_texts = runner.compile([]) if isinstance(program, CpuProgram) else None
        assert for_long_texts is None or isinstance(for_long_texts, CpuProgram)
        return EncoderEngine(program, for_long_texts, tokenizer, info, options.max_num_batched_tokens)
    scheduler = _scheduler(options, pooler, loaded, cache, program, info)
    vocabulary = Vocabulary.of(tokenizer, pooler.vocab_size, cache.context)
    factory = JobFactory(vocabulary, scheduler, options.enable_prefix_caching, program.logits)
    return Engine(program, scheduler, factory, info)


def _warn_of_cache_flags(options: EngineOptions) -> None:
    defaults = EngineOptions()
    for name in ("attention", "kv_cache_dtype", "kv_cache_tokens", "prefix_cache_dir"):
        if getattr(options, name) != getattr(defaults, name):
            _log.warning("%s has no effect on an encoder, which keeps no cache", flag(name))


def _scheduler(
    options: EngineOptions,
    model: Model,
    loaded: RunnerInfo,
    cache: CachePlan,
    program: Program,
    info: EngineInfo,
    proposer: Proposer | None = None,
) -> Scheduler:
    manager = cache.manager(options)
    if options.prefix_cache_dir:
        by_group = zip(*(memory.block_bytes for memory in loaded.memories), strict=True)
        sizes = [sum(parts) for parts in by_group]
        store = _disk_store(options, Fingerprint.parse(info.fingerprint), model, sizes)
        manager.extend_to_disk(store, program, sizes)
    return Scheduler(options, manager, Pacer(_attention_break_even(model, options, loaded)), proposer)


def _disk_store(
    options: EngineOptions, fingerprint: Fingerprint, model: Model, block_bytes: list[int]
) -> DiskStore:
    """Blocks are shared wherever their bytes mean the same. Templates and defaults do not reach them."""
    assert options.prefix_cache_dir
    identity = {
        "base": fingerprint.base,
        "served weights": fingerprint.digests["served weights"],
        "model": model.describe(),
        "layout": [options.tensor_parallel_size, options.pipeline_parallel_size],
        "block bytes": block_bytes,
    }
    capacity = int(options.prefix_cache_dir_gb * 1e9)
    return DiskStore(Path(options.prefix_cache_dir), json.dumps(identity, sort_keys=True), capacity)


def _attention_break_even(model: Model, options: EngineOptions, loaded: RunnerInfo) -> float:
    """The position at which a token's attention takes as long as its matrices."""
    matrices = sum(mixer.active_parameters for mixer in model.mixers())
    attention = sum(mixer.context_products for mixer in model.mixers())
    has_integers = loaded.quantization != "none" or native_formats(loaded) - {"FP8"}
    slowness = _ATTENTION_SLOWNESS if has_integers and options.attention == "f32" else 1
    return matrices / (attention * slowness) if attention else _NEVER
