"""What an engine says about itself: its fingerprint, and its weights for people."""

from msgspec.structs import replace

from elinvar.checkpoint import quantized
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.cache.sizing import CachePlan
from elinvar.model.fingerprint import model_digest
from elinvar.model.loading.architecture import read_config
from elinvar.model.loading.loader import describe_model
from elinvar.model.names import EMBEDDING, HEAD
from elinvar.model.pooler import Model, Pooler
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import NATIVE, Fingerprint
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.runner import RunnerInfo

_FLOAT_FORMATS = {"f32", "f16", "bf16"}


def describe_engine(
    folder: ModelFolder,
    options: EngineOptions,
    model: Model,
    tokenizer: Tokenizer,
    loaded: RunnerInfo,
    cache: CachePlan,
) -> EngineInfo:
    without_weights = EngineInfo(
        fingerprint=str(Fingerprint.of("elinvar", {}, folder, tokenizer, options)),
        vocab_size=model.vocab_size,
        max_model_len=cache.context,
        kv_cache_tokens=cache.kv_tokens,
        description="",
        pooling=model.settings if isinstance(model, Pooler) else None,
        architecture=str(read_config(folder)["model_type"]),
        hidden_size=model.hidden_size,
        parameters=model.layer_parameters + model.table_parameters,
    )
    return with_weights(without_weights, folder, options, model, loaded)


def with_weights(
    info: EngineInfo, folder: ModelFolder, options: EngineOptions, model: Model, loaded: RunnerInfo
) -> EngineInfo:
    """The same engine's description, with the weights that were `loaded`."""
    weights = _kind_of_weights(folder, loaded)
    base = _fingerprint_base(folder, model, options, loaded)
    return replace(
        info,
        fingerprint=str(Fingerprint.parse(info.fingerprint).with_weights(base, loaded.served_digests)),
        description=f"{weights} weights, {loaded.hardware}, context {info.max_model_len:,}",
        weight_bytes=sum(loaded.served_bytes.values()),
        weights=weights,
        is_quantized=not _formats(loaded) <= _FLOAT_FORMATS,
        table_digests={
            name: each for name, each in loaded.tensor_digests.items() if name in (EMBEDDING, HEAD)
        },
    )


def native_formats(loaded: RunnerInfo) -> set[str]:
    """Those of the served formats that --widen-weights would have widened."""
    return {name.upper() for name in _formats(loaded)} & quantized.NATIVE


def _formats(loaded: RunnerInfo) -> set[str]:
    return {digest.partition(":")[0] for digest in loaded.served_digests.values()}


def _fingerprint_base(folder: ModelFolder, model: Model, options: EngineOptions, loaded: RunnerInfo) -> str:
    recipe = f"w.{NATIVE if native_formats(loaded) else loaded.quantization}"
    if model.caches:  # An encoder's attention is always in floats.
        recipe += f"-kv.{options.kv_cache_dtype}"
        if options.attention != "f32":
            recipe += f"-attn.{options.attention}"
    digest = model_digest(describe_model(folder, model), loaded.tensor_digests)
    return f"elinvar-{loaded.arithmetic}-{recipe}-{digest}"


def _kind_of_weights(folder: ModelFolder, loaded: RunnerInfo) -> str:
    if loaded.quantization != "none":
        return loaded.quantization
    if folder.is_gguf:
        return "GGUF"
    return "quantized" if native_formats(loaded) else "unquantized"
