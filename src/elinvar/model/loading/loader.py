"""Reads a folder's architecture, and loads its weights."""

import logging
from collections.abc import Callable, Set
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from elinvar.backend.base import Backend, Collective, Quantization
from elinvar.checkpoint import quantized
from elinvar.checkpoint.adapter_files import is_adapter
from elinvar.checkpoint.folder import ADAPTER_FILE, ADAPTER_WEIGHTS_FILE, PACKED_FILE, ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.checkpoint.tensors import TensorFile, Tensors
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder, ModelForward
from elinvar.model.fingerprint import describe_v2
from elinvar.model.layers.context import Description, Scope
from elinvar.model.layers.mtp import MtpHead
from elinvar.model.layers.weights import Weights
from elinvar.model.loading.architecture import family_of, find_gguf, name_tensors, open_tensors, read_decoder
from elinvar.model.loading.converted import ConvertedWeights
from elinvar.model.loading.host import Host
from elinvar.model.loading.named_tensors import NamedTensors
from elinvar.model.loading.packing import CheckpointWeights
from elinvar.model.loading.tasks import read_model, task_of
from elinvar.model.names import EMBEDDING, HEAD
from elinvar.model.parallel import WHOLE, Shard
from elinvar.model.pooler import Model, Pooler
from elinvar.model.pooling_settings import Task

__all__ = [
    "LoadedModel",
    "OnProgress",
    "check_mtp_head",
    "describe_model",
    "family_of",
    "find_model",
    "load_model",
    "load_mtp_head",
    "read_decoder",
    "read_model",
    "task_of",
    "weight_bytes",
]

OnProgress: TypeAlias = Callable[[float], None]
"""Is told the fraction that is done."""

_log = logging.getLogger(__name__)

# Two tables are compared this many rows at a time, so that the comparison needs little memory.
_COMPARED_ROWS = 1024
_ADAPTER_FILES = (ADAPTER_FILE, ADAPTER_WEIGHTS_FILE, "adapter_model.bin")


@dataclass(frozen=True)
class LoadedModel:
    decoder: Model
    weights: Weights
    forward: ModelForward


def find_model(
    model: str, revision: str | None, tokenizer: str | None, task: Task | None = None
) -> ModelFolder:
    """Locates a model. One that is not supported is refused before its weights are downloaded."""
    folder = locate(
        model, revision, tokenizer, check=partial(read_model, task=task), check_architecture=find_gguf
    )
    # It is no error, since merged models are often published with the adapter that they were made from.
    if any((folder.path / name).exists() for name in _ADAPTER_FILES) and not is_adapter(folder.path):
        _log.warning(
            "%s has a LoRA adapter beside its weights, which is not applied; unless they hold it already, "
            "serve it with --lora-modules NAME=FOLDER",
            model,
        )
    return folder


def describe_model(folder: ModelFolder, model: Model) -> Description:
    """The description behind a model's fingerprints."""
    return describe_v2(model) if isinstance(model, Pooler) else family_of(folder).describe(model)


def weight_bytes(folder: ModelFolder, model: Model, quantization: Quantization | None, widen: bool) -> int:
    """About how much memory `load_model` takes. No weight is read."""
    if folder.is_converted:
        return TensorFile(folder.path / PACKED_FILE).size
    return _sizes(open_tensors(folder), model, _kept_types(widen))[quantization or "none"]


def load_model(
    folder: ModelFolder,
    backend: Backend,
    quantization: Quantization | None,
    on_progress: OnProgress,
    shard: Shard = WHOLE,
    collective: Collective | None = None,
    context: int | None = None,
    host: Host | None = None,
    widen: bool = False,
    hidden: Collective | None = None,
    task: Task | None = None,
    finite: bool = False,
) -> LoadedModel:
    """Loads one shard. With no `quantization`, the weights stay as they are stored.

    Without a `host`, `backend` must be the CPU's.
    `widen` is --widen-weights, and `hidden` is as in `Decoder.load`. With `finite`, floats must be.
    """
    decoder = read_model(folder, context, task)
    host = host or Host.plain(backend)
    weights: Weights
    if folder.is_converted:
        weights = _open_converted(folder, backend, host, quantization, shard)
    else:
        kept = _kept_types(widen)
        weights = _open_checkpoint(
            folder, decoder, backend, host, quantization or "none", kept, shard, on_progress, finite
        )
    with closing(weights):
        forward = decoder.load(weights, shard, collective, hidden)
    if isinstance(weights, CheckpointWeights) and weights.widened:
        _log.warning(
            "The %s tensors were widened to 8 bits, so they take more memory than in the file",
            ", ".join(sorted(weights.widened)),
        )
    return LoadedModel(decoder, weights, forward)


def check_mtp_head(folder: ModelFolder, decoder: Decoder) -> MtpHead:
    """Raises unless the model has a head for --speculate mtp."""
    if not decoder.mtp:
        raise SetupError("--speculate mtp is for Qwen3.5, Qwen3-Next and GLM; use ngram or --draft-model")
    if folder.is_converted:
        raise SetupError("--speculate mtp needs the original model, since a converted one has no head")
    if f"{decoder.mtp.prefix}eh_proj.weight" not in name_tensors(folder, decoder, open_tensors(folder)):
        raise SetupError(f"--speculate mtp needs a head, and {folder.path} was saved without it")
    return decoder.mtp


def load_mtp_head(
    folder: ModelFolder, model: LoadedModel, backend: Backend, port: Collective, host: Host, widen: bool
) -> LoadedModel:
    """The head as a model of one layer. It shares the whole `model`'s embedding and `lm_head`."""
    decoder = model.decoder
    assert isinstance(decoder, Decoder)
    assert decoder.mtp
    assert isinstance(model.weights, CheckpointWeights)
    tensors = name_tensors(folder, decoder, open_tensors(folder))
    kept = _kept_types(widen)
    weights = CheckpointWeights(
        tensors, backend, host.packer, model.weights.quantization, kept, WHOLE, lambda count: None
    )
    shared = model.weights.matrices
    lm_head = partial(decoder.lm_head.forward, shared[EMBEDDING if decoder.lm_head.tied else HEAD])
    with closing(weights):
        forward = decoder.mtp.load(Scope(weights, WHOLE), shared[EMBEDDING], lm_head, port)
    return LoadedModel(replace(decoder, layers=[decoder.mtp.layer]), weights, forward)


def _open_checkpoint(
    folder: ModelFolder,
    model: Model,
    backend: Backend,
    host: Host,
    quantization: Quantization,
    kept: Set[str],
    shard: Shard,
    on_progress: OnProgress,
    finite: bool,
) -> CheckpointWeights:
    stored = open_tensors(folder)
    tensors = name_tensors(folder, model, stored)
    _check_memory(stored, model, quantization, kept, backend.free_bytes(), shard)
    language_model = model.language_model if isinstance(model, Pooler) else model
    if language_model:
        _check_tie(tensors, language_model)
    total = model.layer_parameters + model.table_parameters
    packed = 0

    def on_packed(count: int) -> None:
        nonlocal packed
        packed += count
        on_progress(min(1, packed / total))

    return CheckpointWeights(tensors, backend, host.packer, quantization, kept, shard, on_packed, finite)


def _open_converted(
    folder: ModelFolder, backend: Backend, host: Host, quantization: Quantization | None, shard: Shard
) -> ConvertedWeights:
    converted = ConvertedWeights(folder.path / PACKED_FILE, backend, host)
    if quantization not in (None, converted.quantization):
        raise SetupError(
            f"{folder.path} was converted with --quantization {converted.quantization}; "
            f"use the original model for {quantization}"
        )
    if (needed := converted.size // shard.stages) > (free := backend.free_bytes()):
        raise _too_large(needed, free)
    return converted


def _check_tie(tensors: NamedTensors, decoder: Decoder) -> None:
    """Refuses a tied head that is stored and differs: versions of Transformers disagree on it."""
    if not decoder.lm_head.tied or HEAD not in tensors:
        return
    shape = (decoder.vocab_size, decoder.hidden_size)
    embedding = tensors.read(EMBEDDING, shape)
    head = tensors.read(HEAD, shape)
    for start in range(0, len(head), _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        if not np.array_equal(embedding[rows], head[rows]):
            raise SetupError(
                f"config.json ties the head to the embeddings, but {tensors.stored.path} has a different "
                f"{HEAD}; set tie_word_embeddings to false to use it"
            )
    tensors.stored.release()


def _kept_types(widen: bool) -> Set[str]:
    """The quantized types that are served as they are stored."""
    return quantized.ALWAYS_KEPT if widen else quantized.ALWAYS_KEPT | quantized.NATIVE


def _sizes(stored: Tensors, model: Model, kept: Set[str]) -> dict[str, int]:
    """The bytes of the whole model's weights, under each recipe."""
    in_layers = model.layer_parameters
    in_tables = model.table_parameters
    in_mxfp4 = min(stored.mxfp4_weights(), in_layers)
    per_weight = stored.bytes_per_weight(kept)
    unquantized = int(per_weight * model.unquantized_parameters) if isinstance(model, Pooler) else 0
    fixed = in_mxfp4 * 17 // 32 + in_tables + unquantized
    return {
        "none": int(per_weight * (in_layers + in_tables)) + unquantized,
        "int8": in_layers - in_mxfp4 + fixed,
        "int4": (in_layers - in_mxfp4) * 35 // 64 + fixed,
    }


def _check_memory(
    stored: Tensors, model: Model, quantization: Quantization, kept: Set[str], free: int, shard: Shard
) -> None:
    whole = _sizes(stored, model, kept)
    sizes = {recipe: size // (shard.ranks * shard.stages) for recipe, size in whole.items()}
    if sizes[quantization] <= free:
        return
    if fitting := next((recipe for recipe, size in sizes.items() if size <= free), None):
        cure = f"--quantization {fitting} needs {sizes[fitting] / 1e9:.1f} GB"
        raise _too_large(sizes[quantization], free, cure)
    raise _too_large(sizes[quantization], free)


def _too_large(needed: int, free: int, cure: str = "choose a smaller model") -> SetupError:
    return SetupError(
        f"the weights need {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free; {cure}"
    )
