"""From a folder to a decoder with packed weights."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import TypeAlias

import numpy as np

from elinvar.backend.base import Backend, Quantization
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.gguf.tensors import GgufTensors
from elinvar.checkpoint.tensors import PACKED_FILE, Checkpoint, Tensors
from elinvar.errors import SetupError
from elinvar.model.assembly import Assembly
from elinvar.model.config import DecoderConfig
from elinvar.model.decoder import Decoder
from elinvar.model.families import FAMILIES, Family
from elinvar.model.loading.converted import ConvertedWeights
from elinvar.model.loading.weights import CheckpointWeights, Weights
from elinvar.model.names import EMBEDDING, HEAD, NamedTensors
from elinvar.model.parallel import WHOLE, Shard
from elinvar.model.settings import Settings

OnProgress: TypeAlias = Callable[[float], None]
"""Is told the fraction that is done."""


_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    weights: Weights


def model_digest(config: DecoderConfig, tensor_digests: Mapping[str, str]) -> str:
    """Identifies the configuration and the original weights, however they were split or stored."""
    return hashlib.sha256(_describe([config, tensor_digests]).encode()).hexdigest()[:16]


def read_config(folder: ModelFolder, context: int | None = None) -> DecoderConfig:
    """`context` is the length that the user asked for, which chooses longrope's table."""
    settings = Settings(folder.config, context)
    if settings.get("quantization_config") or settings.get("quantization"):
        method = settings.section("quantization_config").get("quant_method", "pre-quantized")
        raise SetupError(
            f"{method} weights are not supported; use the original model with --quantization int8 or int4"
        )
    return _family(folder).read_config(settings)


def load_model(
    folder: ModelFolder,
    backend: Backend,
    quantization: Quantization | None,
    on_progress: OnProgress,
    shard: Shard = WHOLE,
    context: int | None = None,
) -> Model:
    """With no `quantization`, the weights stay as they are stored."""
    config = read_config(folder, context)
    if (folder.path / PACKED_FILE).exists():
        converted = ConvertedWeights(folder.path / PACKED_FILE, backend)
        if quantization not in (None, converted.quantization):
            raise SetupError(
                f"{folder.path} was converted with --quantization {converted.quantization}; "
                f"use the original model for {quantization}"
            )
        return Model(Assembly(config, converted, shard).decoder(), converted)

    stored = GgufTensors(folder.path) if folder.is_gguf else Checkpoint(folder)
    _check_memory(stored, config, quantization or "none", backend.free_bytes(), shard)
    tensors = NamedTensors(stored, config, _family(folder).aliases)
    _check_tie(tensors, config)
    packed = 0

    def on_packed(count: int) -> None:
        nonlocal packed
        packed += count
        on_progress(min(1, packed / (config.layer_weights + config.table_weights)))

    weights = CheckpointWeights(tensors, backend, quantization or "none", on_packed)
    decoder = Assembly(config, weights, shard).decoder()
    if weights.widened:
        _log.warning(
            "The %s tensors were widened to 8 bits, so they take more memory than in the file",
            ", ".join(sorted(weights.widened)),
        )
    return Model(decoder, weights)


def _family(folder: ModelFolder) -> Family:
    name = folder.config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise SetupError(
            f"model_type {name!r} in {folder.file('config.json')} is not supported; choose a model of one "
            f"of these: {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]


def _check_tie(tensors: NamedTensors, config: DecoderConfig) -> None:
    """Versions of Transformers disagree on which of two different tables would be the head."""
    if config.tied_head and HEAD in tensors:
        embedding, head = (
            tensors.read(name, (config.vocab_size, config.hidden_size)) for name in (EMBEDDING, HEAD)
        )
        if any(
            not np.array_equal(embedding[row : row + 1024], head[row : row + 1024])
            for row in range(0, len(head), 1024)
        ):
            raise SetupError(
                f"config.json ties the head to the embeddings, but {tensors.stored.path} has a different "
                f"{HEAD}; set tie_word_embeddings to false to use it"
            )
        tensors.stored.release()


def _check_memory(
    stored: Tensors, config: DecoderConfig, quantization: Quantization, free: int, shard: Shard
) -> None:
    sizes = {
        "none": int(stored.bytes_per_weight() * (config.layer_weights + config.table_weights)),
        "int8": config.layer_weights + config.table_weights,
        "int4": config.layer_weights * 35 // 64 + config.table_weights,
    }
    sizes = {name: size // (shard.ranks * shard.stages) for name, size in sizes.items()}
    if sizes[quantization] > free:
        fitting = next((name for name, size in sizes.items() if size <= free), None)
        cure = (
            f"--quantization {fitting} needs {sizes[fitting] / 1e9:.1f} GB"
            if fitting
            else "choose a smaller model"
        )
        raise SetupError(
            f"the weights need {sizes[quantization] / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB "
            f"is free; {cure}"
        )


def _describe(value: object) -> str:
    """Leaves out fields at their defaults, so that a new option keeps existing fingerprints."""

    def changed(item: object) -> dict[str, object]:
        assert is_dataclass(item)
        pairs = ((field, getattr(item, field.name)) for field in fields(item))
        return {
            field.name: held for field, held in pairs if field.default is MISSING or held != field.default
        }

    return json.dumps(value, default=changed, sort_keys=True)
