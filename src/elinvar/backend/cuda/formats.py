"""The traits of the weight formats that run on a GPU. They describe the layouts of csrc/formats/."""

from typing import Any, Literal, NamedTuple

import torch


class Format(NamedTuple):
    floats: Any = None
    """The weights' dtype, in a float format."""
    float_run: int = 1
    """Neighbouring inputs that the CPU's layout of floats keeps together."""
    nibbles: Literal["none", "uniform", "normal"] = "none"
    """In a format of 4 bits, how the levels are spaced."""
    scale_run: int = 64
    """Inputs that share a scale."""
    tile_scales: Any = None
    """The dtype of each run's weight scales, if runs have their own."""
    channel_scales: bool = False
    input_scales: bool = False
    rotated: bool = False


FORMATS = {
    "f32": Format(floats=torch.float32),
    "f16": Format(floats=torch.float16),
    "bf16": Format(floats=torch.bfloat16, float_run=2),
    "int8": Format(channel_scales=True, rotated=True),
    "int4": Format(nibbles="normal", tile_scales=torch.bfloat16, input_scales=True, rotated=True),
    "q8_0": Format(scale_run=32, tile_scales=torch.float16),
    "q4_0": Format(nibbles="uniform", scale_run=32, tile_scales=torch.float16),
}
