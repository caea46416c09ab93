"""Loads a model, sizes the KV cache, and puts an engine together."""

import logging
from collections.abc import Callable

from elinvar.backend.base import Quantization
from elinvar.backend.devices import has_gpu_driver
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.cache.sizing import plan_cache
from elinvar.engine.engine import Engine
from elinvar.engine.jobs.factory import JobFactory
from elinvar.engine.jobs.sample_state import Vocabulary
from elinvar.engine.scheduling.pacer import Pacer
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.speculation.ngram import NgramProposer
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.fingerprint import model_digest
from elinvar.model.loading.loader import family_of, read_decoder
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import Fingerprint
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.runner import Runner, RunnerInfo

_log = logging.getLogger(__name__)

# Attention multiplies floats, which is about this much slower than a quantized linear layer.
_ATTENTION_SLOWNESS = 3
# A position beyond any context.
_NEVER = 1e9


def build_engine(folder: ModelFolder, options: EngineOptions, load: Callable[[], Runner]) -> Engine:
    """`load` is called once the quick checks have passed."""
    decoder = read_decoder(folder, options.max_model_len)
    if (options.max_model_len or 0) > decoder.max_positions:
        raise SetupError(
            f"--max-model-len is {options.max_model_len}, but the model's limit is {decoder.max_positions}"
        )
    if options.device is None and has_gpu_driver():
        _log.warning("This machine has an NVIDIA GPU; --device cuda uses it, with the [cuda] extra")
    tokenizer = Tokenizer(folder)

    runner = load()
    loaded = runner.info()
    if loaded.description != decoder.describe():
        raise SetupError("the shards have another config.json; give every machine the same files")
    cache = plan_cache(decoder.caches, decoder.max_positions, options, loaded.memories)
    program = runner.compile(cache.blocks)

    pacer = Pacer(_attention_break_even(decoder, loaded.quantization))
    proposer = NgramProposer() if options.speculate else None
    scheduler = Scheduler(options, cache.manager(options), pacer, proposer)
    vocabulary = Vocabulary.of(tokenizer, decoder.vocab_size, cache.context)
    weights = _kind_of_weights(folder, loaded)
    info = EngineInfo(
        fingerprint=str(_fingerprint(folder, decoder, tokenizer, options, loaded)),
        vocab_size=decoder.vocab_size,
        max_model_len=cache.context,
        kv_cache_tokens=cache.kv_tokens,
        description=f"{weights} weights, {loaded.hardware}, context {cache.context:,}",
    )
    return Engine(program, scheduler, JobFactory(vocabulary, scheduler, options.enable_prefix_caching), info)


def _fingerprint(
    folder: ModelFolder, decoder: Decoder, tokenizer: Tokenizer, options: EngineOptions, loaded: RunnerInfo
) -> Fingerprint:
    recipe = f"w.{loaded.quantization}-kv.{options.kv_cache_dtype}"
    digest = model_digest(family_of(folder).describe(decoder), loaded.tensor_digests)
    base = f"elinvar-{loaded.arithmetic}-{recipe}-{digest}"
    return Fingerprint.of(base, loaded.served_digests, folder, tokenizer, options)


def _attention_break_even(decoder: Decoder, quantization: Quantization) -> float:
    """The position at which a token's attention takes as long as its matrices."""
    matrices = sum(mixer.active_parameters for mixer in decoder.mixers())
    attention = sum(mixer.context_products for mixer in decoder.mixers())
    slowness = 1 if quantization == "none" else _ATTENTION_SLOWNESS
    return matrices / (attention * slowness) if attention else _NEVER


def _kind_of_weights(folder: ModelFolder, loaded: RunnerInfo) -> str:
    if loaded.quantization != "none":
        return loaded.quantization
    return "GGUF" if folder.is_gguf else "unquantized"
