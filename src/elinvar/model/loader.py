"""From a folder to a decoder with packed weights."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Protocol, TypeAlias

from elinvar.backend.base import Backend, Quantization
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.tensors import PACKED_FILE, Checkpoint
from elinvar.errors import SetupError
from elinvar.model import llama
from elinvar.model.config import DecoderConfig, Settings
from elinvar.model.converted import ConvertedWeights
from elinvar.model.decoder import Decoder
from elinvar.model.shard import WHOLE, Shard
from elinvar.model.weights import CheckpointWeights, Weights

OnProgress: TypeAlias = Callable[[float], None]
"""Is told the fraction that is done."""


class Family(Protocol):
    def read_config(self, settings: Settings) -> DecoderConfig: ...

    def load(self, config: DecoderConfig, weights: Weights, shard: Shard) -> Decoder: ...


_FAMILIES: dict[str, Family] = {"llama": llama}


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    weights: Weights


def model_digest(config: DecoderConfig, tensor_digests: Mapping[str, str]) -> str:
    """Identifies the configuration and the original weights, however they were split or stored."""
    return hashlib.sha256(_describe([config, tensor_digests]).encode()).hexdigest()[:16]


def read_config(folder: ModelFolder) -> DecoderConfig:
    if folder.config.get("quantization_config"):
        method = Settings(folder.config).section("quantization_config").get("quant_method", "pre-quantized")
        raise SetupError(
            f"{method} weights are not supported; use the original model with --quantization int8 or int4"
        )
    return _family(folder).read_config(Settings(folder.config))


def load_model(
    folder: ModelFolder,
    backend: Backend,
    quantization: Quantization | None,
    on_progress: OnProgress,
    shard: Shard = WHOLE,
) -> Model:
    """With no `quantization`, the weights stay as they are stored."""
    config = read_config(folder)
    weights: Weights
    if (folder.path / PACKED_FILE).exists():
        weights = ConvertedWeights(folder.path / PACKED_FILE)
        if quantization not in (None, weights.quantization):
            raise SetupError(
                f"{folder.path} was converted with --quantization {weights.quantization}; "
                f"use the original model for {quantization}"
            )
    else:
        _check_memory(folder, config, quantization or "none", backend.free_bytes(), shard)
        packed = 0

        def on_packed(count: int) -> None:
            nonlocal packed
            packed += count
            on_progress(packed / (config.layer_weights + config.table_weights))

        weights = CheckpointWeights(Checkpoint(folder), backend, quantization or "none", on_packed)
    return Model(_family(folder).load(config, weights, shard), weights)


def _family(folder: ModelFolder) -> Family:
    name = folder.config.get("model_type")
    if not isinstance(name, str) or name not in _FAMILIES:
        raise SetupError(
            f"model_type {name!r} in {folder.path / 'config.json'} is not one of: {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[name]


def _check_memory(
    folder: ModelFolder, config: DecoderConfig, quantization: Quantization, free: int, shard: Shard
) -> None:
    item = 4 if "float32" in (folder.config.get("dtype"), folder.config.get("torch_dtype")) else 2
    sizes = {
        "none": item * (config.layer_weights + config.table_weights),
        "int8": config.layer_weights + config.table_weights,
        "int4": config.layer_weights * 17 // 32 + config.table_weights,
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
