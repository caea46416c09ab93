import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Attention, Floats, SampleRequest, SampleResult, Span

BLOCK_SIZE: int
PANEL: int

class WeightFormat(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    q8_0 = 5
    q4_0 = 6

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2

class KvFormat(enum.Enum):
    f16 = 0
    int8 = 1

def supported_sets() -> list[str]: ...
def arithmetic_digest(kernel_set: str, rounds: int, /) -> int: ...
def noise_key(seed: int, position: int, /) -> tuple[int, int]: ...
def matrix_bytes(format: WeightFormat, outputs: int, inputs: int, /) -> int: ...
def block_bytes(format: KvFormat, layers: int, kv_heads: int, head_dim: int, /) -> int: ...

class Device:
    def __init__(self, kernel_set: str, threads: int, /) -> None: ...
    def pack(
        self,
        parts: Sequence[NDArray[np.uint8]],
        whole: Sequence[NDArray[np.uint8]],
        source: WeightFormat,
        inputs: int,
        gated: bool,
        format: WeightFormat,
        out: NDArray[np.uint8],
    ) -> None: ...

class Matrix:
    def __init__(self, data: NDArray[np.uint8], format: WeightFormat, outputs: int, inputs: int) -> None: ...

class Program:
    def __init__(self, device: Device) -> None: ...
    def add_cache(
        self,
        cache: NDArray[np.uint8],
        format: KvFormat,
        layers: int,
        kv_heads: int,
        head_dim: int,
    ) -> None: ...
    def add_slot(self, width: int, outputs_only: bool, fanout: int, /) -> int: ...
    def embed(self, out: int, table: Matrix, scale: float, positions: Matrix | None) -> None: ...
    def norm(
        self, out: int, x: int, residual: int | None, gain: Floats, bias: Floats | None, epsilon: float
    ) -> None: ...
    def linear(
        self,
        out: int,
        x: int,
        routes: int | None,
        residual: int | None,
        matrices: Sequence[Matrix],
        bias: Floats | None,
        gated: bool,
        activation: Activation,
    ) -> None: ...
    def soft_cap(self, out: int, x: int, cap: float, /) -> None: ...
    def route(self, out: int, logits: int, normalized: bool, /) -> None: ...
    def mix_experts(self, out: int, results: int, routes: int, residual: int | None) -> None: ...
    def rotary_angles(self, out: int, frequencies: Floats, scale: float, /) -> None: ...
    def attention(self, out: int, qkv: int, angles: int | None, layer: Attention) -> None: ...
    def output_rows(self, out: int, x: int, /) -> None: ...
    def run(self, spans: Sequence[Span], /) -> list[int]: ...
    def pause(self) -> None: ...
    def resume(self) -> list[int]: ...
    def write(self, slot: int, rows: Floats, /) -> None: ...
    def replace(self, slot: int, rows: Floats, /) -> None: ...
    def sample(self, logits: int, draws: Sequence[SampleRequest], /) -> list[SampleResult]: ...
    def read(self, slot: int, /) -> Floats: ...
