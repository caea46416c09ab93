"""Finds a folder's family and settings, and with them the names of its tensors."""

from functools import partial
from pathlib import Path
from typing import Any

from elinvar.checkpoint.folder import SINGLE_FILE, ModelFolder
from elinvar.checkpoint.gguf.tensors import GgufTensors
from elinvar.checkpoint.prequantized.config import QuantizationConfig, read_quantization
from elinvar.checkpoint.prequantized.tensors import PrequantizedTensors
from elinvar.checkpoint.tensors import Checkpoint, JoinedTensors, Tensors
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.encoder import Encoder
from elinvar.model.families import ENCODERS, FAMILIES
from elinvar.model.families.family import Family
from elinvar.model.gguf import Gguf, Metadata
from elinvar.model.loading.named_tensors import NamedTensors
from elinvar.model.loading.survey import check_tensors, draft_layers
from elinvar.model.names import Source
from elinvar.model.pooler import Model, Pooler
from elinvar.model.settings import Settings


def find_gguf(file: Path | str, architecture: object, kind: object = "model") -> tuple[str, Gguf]:
    """The model type and the format for a file's general.architecture and general.type."""
    families = [*FAMILIES.items(), *ENCODERS.items()]
    formats = {gguf.architecture: (name, gguf) for name, family in families for gguf in family.ggufs}
    if kind == "adapter":
        raise SetupError(f"{file} is a LoRA adapter in GGUF; serve the folder that PEFT saved it in")
    if str(architecture) not in formats or kind != "model":
        raise SetupError(
            f"{file} holds a {str(architecture)[:40]!r} {' '.join(str(kind)[:40].split())}, and GGUF is read "
            f"only for these architectures: {', '.join(sorted(formats))}; use the model's safetensors"
        )
    return formats[str(architecture)]


def read_config(folder: ModelFolder) -> dict[str, Any]:
    """A folder's config.json, or the one that a GGUF file stands for."""
    if not folder.gguf:
        return folder.config
    model_type, gguf, meta = _read_gguf(folder)
    return {"model_type": model_type} | gguf.read_config(meta) | folder.config


def is_encoder(folder: ModelFolder) -> bool:
    config = read_config(folder)
    name = str(config.get("model_type"))
    return name in ENCODERS and (name not in FAMILIES or bool(config.get("use_bidirectional_attention")))


def family_of(folder: ModelFolder) -> Family:
    name = read_config(folder).get("model_type")
    for model_type, family in (ENCODERS if is_encoder(folder) else FAMILIES).items():
        if name in (model_type, *family.other_names):
            return family
    raise SetupError(
        f"model_type {name!r} in {folder.file('config.json')} is not supported; choose a model of one "
        f"of these: {', '.join(FAMILIES | ENCODERS)}"
    )


def read_backbone(folder: ModelFolder, context: int | None = None) -> Decoder | Encoder:
    """The architecture alone. `context` is the length asked for, which chooses longrope's factors."""
    settings = Settings(read_config(folder), context)
    family = family_of(folder)
    _quantization(folder)
    if not is_encoder(folder):
        for section in (settings, settings.section("text_config")):
            section.require(is_causal=True)
    return family.build(settings)


def read_decoder(folder: ModelFolder, context: int | None = None) -> Decoder:
    """As `read_backbone`, for a model that is to generate."""
    backbone = read_backbone(folder, context)
    if isinstance(backbone, Encoder):
        raise SetupError(f"{folder.root} is an encoder, which embeds or reranks, and cannot generate text")
    return backbone


def open_tensors(folder: ModelFolder) -> Tensors:
    if folder.is_gguf:
        return GgufTensors(folder.path)
    config = _quantization(folder)
    return PrequantizedTensors(Checkpoint(folder), config) if config else Checkpoint(folder)


def name_tensors(folder: ModelFolder, model: Model, stored: Tensors) -> NamedTensors:
    """The tensors by the names that layers ask for. It raises if one is missing or would not be used."""
    settings = _text_settings(folder)
    backbone = model.backbone if isinstance(model, Pooler) else model
    is_tied = isinstance(backbone, Decoder) and backbone.lm_head.tied
    left_out = left_out_tensors(folder, len(backbone.layers))
    zero_biases = stored.zero_biases() if isinstance(stored, PrequantizedTensors) else set()
    if isinstance(model, Pooler):
        files = {prefix: folder.root / path / SINGLE_FILE for prefix, path in model.subfolders.items()}
        stored = JoinedTensors(stored, files)
        if model.settings.task == "embed":
            left_out.append("score.*")

    if folder.gguf:
        _, gguf, meta = _read_gguf(folder)
        left_out += [f"blk.{index}.*" for index in range(meta.layers, meta.size("block_count"))]
        restore = partial(gguf.restore, settings)
        tensors = NamedTensors(stored, partial(gguf.sources, meta, settings), is_tied, restore)
    else:
        tensors = NamedTensors(stored, partial(_sources, backbone), is_tied)
    tensors.used |= zero_biases
    check_tensors(tensors, model, left_out)
    return tensors


def left_out_tensors(folder: ModelFolder, layers: int) -> list[str]:
    """Globs for the tensors that a model of so many layers knowingly does not use."""
    settings = _text_settings(folder)
    return [*family_of(folder).left_out(settings), *draft_layers(settings, layers)]


def _text_settings(folder: ModelFolder) -> Settings:
    settings = Settings(read_config(folder))
    return settings.section("text_config") if settings.get("text_config") else settings


def _sources(backbone: Decoder | Encoder, name: str) -> list[Source]:
    """Every place where a tensor may be stored, the usual one last."""
    if isinstance(backbone, Encoder):
        return [*backbone.aliases(name)] or [Source(name)]
    name = backbone.mtp.stored_name(name) if backbone.mtp else name
    return [*backbone.aliases(name), Source(name)]


def _read_gguf(folder: ModelFolder) -> tuple[str, Gguf, Metadata]:
    assert folder.gguf
    values = folder.gguf.values
    found = find_gguf(folder.path, values.get("general.architecture"), values.get("general.type", "model"))
    return *found, Metadata(folder.path, folder.gguf)


def _quantization(folder: ModelFolder) -> QuantizationConfig | None:
    """How a folder's weights are quantized, unless its family reads them itself."""
    settings = Settings(read_config(folder))
    for section in (settings, settings.section("text_config")):
        if section.get("quantization_config") or section.get("quantization"):
            method = section.section("quantization_config").get("quant_method")
            if method not in family_of(folder).quant_methods:
                return read_quantization(section.get("quantization_config") or {})
    return None
