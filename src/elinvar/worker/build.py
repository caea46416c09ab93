"""Loads a model, sizes the KV cache, and puts an engine together."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from elinvar.backend.base import AsyncProgram, Program
from elinvar.backend.cpu.program import CpuProgram
from elinvar.backend.devices import has_gpu_driver
from elinvar.checkpoint import quantized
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
from elinvar.model.fingerprint import model_digest
from elinvar.model.loading.architecture import read_config
from elinvar.model.loading.loader import describe_model, read_model
from elinvar.model.pooler import Model, Pooler
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import NATIVE, Fingerprint
from elinvar.request.options import EngineOptions, flag
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.drafting import Drafting
from elinvar.worker.runner import LocalRunner, Runner, RunnerInfo

_log = logging.getLogger(__name__)

# Attention multiplies floats, which is about this much slower than a quantized linear layer.
_ATTENTION_SLOWNESS = 3
# A position beyond any context.
_NEVER = 1e9


def build_engine(folder: ModelFolder, options: EngineOptions, load: Callable[[], Runner]) -> BaseEngine:
    """`load` is called once the quick checks have passed."""
    model = read_model(folder, options.max_model_len, options.task)
    if options.device is None and has_gpu_driver():
        _log.warning("This machine has an NVIDIA GPU; --device cuda uses it, with the [cuda] extra")
    if isinstance(model, Pooler):
        return _build_for_pooling(folder, options, model, load)
    return _build_for_generating(folder, options, model, load)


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
    info = _describe(folder, options, decoder, tokenizer, loaded, cache)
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
    info = _describe(folder, options, pooler, tokenizer, loaded, cache)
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


def _describe(
    folder: ModelFolder,
    options: EngineOptions,
    model: Model,
    tokenizer: Tokenizer,
    loaded: RunnerInfo,
    cache: CachePlan,
) -> EngineInfo:
    weights = _kind_of_weights(folder, loaded)
    return EngineInfo(
        fingerprint=str(_fingerprint(folder, model, tokenizer, options, loaded)),
        vocab_size=model.vocab_size,
        max_model_len=cache.context,
        kv_cache_tokens=cache.kv_tokens,
        description=f"{weights} weights, {loaded.hardware}, context {cache.context:,}",
        pooling=model.settings if isinstance(model, Pooler) else None,
        architecture=str(read_config(folder)["model_type"]),
        hidden_size=model.hidden_size,
        parameters=model.layer_parameters + model.table_parameters,
        weight_bytes=sum(loaded.served_bytes.values()),
        weights=weights,
    )


def _fingerprint(
    folder: ModelFolder, model: Model, tokenizer: Tokenizer, options: EngineOptions, loaded: RunnerInfo
) -> Fingerprint:
    recipe = f"w.{NATIVE if _native_formats(loaded) else loaded.quantization}"
    if model.caches:  # An encoder's attention is always in floats.
        recipe += f"-kv.{options.kv_cache_dtype}"
        if options.attention != "f32":
            recipe += f"-attn.{options.attention}"
    digest = model_digest(describe_model(folder, model), loaded.tensor_digests)
    base = f"elinvar-{loaded.arithmetic}-{recipe}-{digest}"
    return Fingerprint.of(base, loaded.served_digests, folder, tokenizer, options)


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


def _native_formats(loaded: RunnerInfo) -> set[str]:
    """Those of the served formats that --widen-weights would have widened."""
    return {digest.partition(":")[0].upper() for digest in loaded.served_digests.values()} & quantized.NATIVE


def _attention_break_even(model: Model, options: EngineOptions, loaded: RunnerInfo) -> float:
    """The position at which a token's attention takes as long as its matrices."""
    matrices = sum(mixer.active_parameters for mixer in model.mixers())
    attention = sum(mixer.context_products for mixer in model.mixers())
    has_integers = loaded.quantization != "none" or _native_formats(loaded) - {"FP8"}
    slowness = _ATTENTION_SLOWNESS if has_integers and options.attention == "f32" else 1
    return matrices / (attention * slowness) if attention else _NEVER


def _kind_of_weights(folder: ModelFolder, loaded: RunnerInfo) -> str:
    if loaded.quantization != "none":
        return loaded.quantization
    if folder.is_gguf:
        return "GGUF"
    return "quantized" if _native_formats(loaded) else "unquantized"
