"""Reads a `quantization_config`. The tensors' own shapes say the rest, which may differ between modules."""

from dataclasses import dataclass
from typing import Any

from elinvar.errors import SetupError

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mixed-precision", "dense"),
)


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    row_groups: frozenset[int] = frozenset()
    column_groups: frozenset[int] = frozenset()
    """How many outputs, and how many inputs, may share a scale."""
    zeros_lack_one: bool = False
    """Whether it is GPTQ's first version, which stores each zero point less 1."""


def read_quantization(settings: dict[str, Any]) -> QuantizationConfig:
    """Raises, naming it, for a method or a variant of one that is not supported."""
    method = settings.get("quant_method", "pre-quantized")
    group = _sizes([settings.get("group_size")])
    layout = settings.get("checkpoint_format") or settings.get("format")
    match method:
        case "awq":
            _require(method, "version", str(settings.get("version") or layout or "gemm").lower(), "gemm")
            _require(method, "bits", settings.get("bits", 4), 4)
            return QuantizationConfig(method, column_groups=group)
        case "gptq":
            _require(method, "checkpoint_format", layout or "gptq", "gptq", "gptq_v2")
            _require(method, "bits", settings.get("bits", 4), 2, 3, 4, 8)
            _require(method, "pack_dtype", settings.get("pack_dtype", "int32"), "int32")
            _refuse(method, settings, "rotation", "adapter", "is_marlin_format")
            return QuantizationConfig(method, column_groups=group, zeros_lack_one=layout != "gptq_v2")
        case "fp8":
            _require(method, "fmt", settings.get("fmt", "e4m3"), "e4m3")
            return _with_blocks(method, [settings.get("weight_block_size")], frozenset())
        case "compressed-tensors":
            return _read_compressed(settings)
    raise _unsupported(f"{str(method)[:40]} weights are")


def _read_compressed(settings: dict[str, Any]) -> QuantizationConfig:
    method = "compressed-tensors"
    _refuse(method, settings, "transform_config")
    _require(method, "sparsity", _section(settings.get("sparsity_config")).get("format", "dense"), "dense")
    schemes = [_section(scheme) for scheme in _section(settings.get("config_groups")).values()]
    for scheme in (settings, *schemes):
        _require(method, "format", scheme.get("format") or "dense", *_COMPRESSED_FORMATS)
    weights = [_section(scheme.get("weights")) for scheme in schemes]
    groups = _sizes([each.get("group_size") for each in weights])
    return _with_blocks(method, [each.get("block_structure") for each in weights], groups)


def _with_blocks(method: str, blocks: list[Any], groups: frozenset[int]) -> QuantizationConfig:
    blocks = [block for block in blocks if isinstance(block, list) and len(block) == 2]
    rows = _sizes([block[0] for block in blocks])
    columns = _sizes([block[1] for block in blocks])
    return QuantizationConfig(method, rows, columns | groups)


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sizes(values: list[Any]) -> frozenset[int]:
    return frozenset(value for value in values if type(value) is int and 0 < value < 2**31)


def _require(method: str, name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _unsupported(f"{method} weights with {name} {str(value)[:40]!r} are")


def _refuse(method: str, settings: dict[str, Any], *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise _unsupported(f"{method} weights with {name} are")


def _unsupported(subject: str) -> SetupError:
    return SetupError(f"{subject} not supported; use the original model with --quantization int8 or int4")
