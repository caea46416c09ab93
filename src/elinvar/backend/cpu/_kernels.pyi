import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Choice, Draw, Floats, Span

BLOCK_SIZE: int
PANEL: int

class WeightFormat(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4

class KvFormat(enum.Enum):
    f16 = 0
    int8 = 1

def supported_sets() -> list[str]: ...
def arithmetic_digest(kernel_set: str, rounds: int, /) -> int: ...
def matrix_bytes(format: WeightFormat, outputs: int, inputs: int, /) -> int: ...
def block_bytes(format: KvFormat, layers: int, kv_heads: int, head_dim: int, /) -> int: ...

class Device:
    def __init__(self, kernel_set: str, threads: int, /) -> None: ...
    def pack(
        self,
        parts: Sequence[NDArray[np.uint8]],
        source: WeightFormat,
        inputs: int,
        gated: bool,
        format: WeightFormat,
        out: NDArray[np.uint8],
    ) -> None: ...

class Matrix:
    def __init__(self, data: NDArray[np.uint8], format: WeightFormat, outputs: int, inputs: int) -> None: ...

class Program:
    def __init__(
        self,
        device: Device,
        cache: NDArray[np.uint8],
        format: KvFormat,
        layers: int,
        kv_heads: int,
        head_dim: int,
    ) -> None: ...
    def add_slot(self, width: int, outputs_only: bool, /) -> int: ...
    def embed(self, out: int, table: Matrix, /) -> None: ...
    def rms_norm(self, out: int, x: int, gain: Floats, epsilon: float, /) -> None: ...
    def linear(
        self, out: int, x: int, residual: int | None, matrix: Matrix, bias: Floats | None, gated: bool
    ) -> None: ...
    def rotary_angles(self, out: int, frequencies: Floats, scale: float, /) -> None: ...
    def attention(self, out: int, qkv: int, angles: int, layer: int, heads: int, scale: float, /) -> None: ...
    def output_rows(self, out: int, x: int, /) -> None: ...
    def run(self, spans: Sequence[Span], /) -> list[int]: ...
    def sample(self, logits: int, draws: Sequence[Draw], /) -> list[Choice]: ...
    def read(self, slot: int, /) -> Floats: ...
