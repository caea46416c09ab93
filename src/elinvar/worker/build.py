"""Loads a model, sizes the KV cache, and puts an engine together."""

import logging
from collections.abc import Callable

from elinvar.backend.base import BLOCK_SIZE
from elinvar.backend.devices import has_gpu_driver
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.engine import Engine
from elinvar.engine.jobs.sample_state import Vocabulary
from elinvar.engine.scheduling.pacer import Pacer
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.errors import SetupError
from elinvar.model.config import DecoderConfig
from elinvar.model.loading.loader import model_digest, read_config
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.runner import Runner

_log = logging.getLogger(__name__)

# Unless its size is given, the cache keeps this many full contexts of finished requests.
_IDLE_CONTEXTS = 1
# Attention multiplies floats, which is about this much slower than a quantized linear layer.
_ATTENTION_SLOWNESS = 3


def build_engine(folder: ModelFolder, options: EngineOptions, load: Callable[[], Runner]) -> Engine:
    """`load` is called once the quick checks have passed."""
    config = read_config(folder, options.max_model_len)
    if (options.max_model_len or 0) > config.max_positions:
        raise SetupError(
            f"--max-model-len is {options.max_model_len}, but the model's limit is {config.max_positions}"
        )
    if options.device is None and has_gpu_driver():
        _log.warning("This machine has an NVIDIA GPU; --device cuda uses it, with the [cuda] extra")
    tokenizer = Tokenizer(folder)
    runner = load()
    facts = runner.facts()
    quantization = facts.quantization
    blocks = _pool_blocks(options, config, facts.free_bytes, facts.block_bytes)
    context = _context_limit(options, config, blocks * BLOCK_SIZE)
    program = runner.compile(blocks)

    pool = BlockPool(
        blocks, max_idle=blocks if options.kv_cache_tokens else _IDLE_CONTEXTS * context // BLOCK_SIZE
    )
    attention = (
        2
        * config.layers
        * config.heads
        * config.head_dim
        * (1 if quantization == "none" else _ATTENTION_SLOWNESS)
    )
    scheduler = Scheduler(options, pool, Pacer(parity=config.token_products / attention))
    weights = quantization if quantization != "none" else "GGUF" if folder.is_gguf else "unquantized"
    recipe = f"w.{quantization}-kv.{options.kv_cache_dtype}"
    info = EngineInfo(
        fingerprint=f"elinvar-{facts.arithmetic}-{recipe}-{model_digest(config, facts.tensor_digests)}",
        vocab_size=config.vocab_size,
        max_model_len=context,
        kv_cache_tokens=blocks * BLOCK_SIZE,
        description=f"{weights} weights, {facts.description}, context {context:,}",
    )
    return Engine(program, scheduler, Vocabulary.of(tokenizer, config.vocab_size, context), options, info)


def _pool_blocks(options: EngineOptions, config: DecoderConfig, free: int, block_bytes: int) -> int:
    context_blocks = -(-(options.max_model_len or config.max_positions) // BLOCK_SIZE)
    if options.kv_cache_tokens:
        blocks = -(-options.kv_cache_tokens // BLOCK_SIZE)
    else:
        blocks = min(
            free // 2 // block_bytes,
            options.max_num_seqs * (context_blocks + 1) + _IDLE_CONTEXTS * context_blocks,
        )
        blocks = max(blocks, context_blocks if options.max_model_len else 1)
    if blocks * block_bytes > free:
        raise SetupError(
            f"a KV cache of {blocks * BLOCK_SIZE:,} tokens needs {blocks * block_bytes / 1e9:.1f} GB "
            "of memory and "
            f"{free / 1e9:.1f} GB is free; lower --kv-cache-tokens or --max-model-len"
        )
    return blocks


def _context_limit(options: EngineOptions, config: DecoderConfig, pool_tokens: int) -> int:
    """Any request that is accepted must fit the pool alone, or it would wait for ever."""
    context = options.max_model_len or config.max_positions
    if context <= pool_tokens:
        return context
    if options.max_model_len:
        raise SetupError(f"--max-model-len is {context}, but --kv-cache-tokens holds only {pool_tokens}")
    _log.warning(
        "The KV cache holds %d tokens, so the context is limited to that instead of %d", pool_tokens, context
    )
    return pool_tokens
