"""The traits of the weight formats that run on a GPU. They describe the layouts of csrc/formats/."""

from typing import Any, NamedTuple

import torch


class Format(NamedTuple):
    floats: Any = None
    """The weights' dtype, in a float format."""
    float_run: int = 1
    """Neighbouring inputs that the CPU's layout of floats keeps together."""
    levels: tuple[int, ...] | None = None
    """In a format of 4 bits, the integer that each nibble stands for."""
    scale_run: int = 64
    """Inputs that share a scale."""
    tile_scales: Any = None
    """The dtype of each run's weight scales, if runs have their own. A byte is an exponent."""
    channel_scales: bool = False
    input_scales: bool = False
    rotated: bool = False


_NORMAL = (-127, -98, -77, -60, -45, -31, -18, -6, 6, 18, 31, 45, 60, 77, 98, 127)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

FORMATS = {
    "f32": Format(floats=torch.float32),
    "f16": Format(floats=torch.float16),
    "bf16": Format(floats=torch.bfloat16, float_run=2),
    "int8": Format(channel_scales=True, rotated=True),
    "int4": Format(levels=_NORMAL, tile_scales=torch.bfloat16, input_scales=True, rotated=True),
    "q8_0": Format(scale_run=32, tile_scales=torch.float16),
    "q4_0": Format(levels=tuple(range(-8, 8)), scale_run=32, tile_scales=torch.float16),
    "mxfp4": Format(levels=_DOUBLED_E2M1, scale_run=32, tile_scales=torch.uint8),
}
