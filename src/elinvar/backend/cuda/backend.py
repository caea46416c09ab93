"""`Backend` on an NVIDIA GPU, or in Triton's interpreter."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from numpy.typing import NDArray

from elinvar.backend.base import CacheShape, Capacity, GroupShape, Ops, PackedMatrix, Quantization, Rows
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.cuda import cache, launching, state
from elinvar.backend.cuda.matrix import upload
from elinvar.backend.cuda.program import CudaProgram
from elinvar.backend.ops import record
from elinvar.backend.weights import Widen
from elinvar.errors import SetupError

# Raise this whenever a change alters any bit of any answer.
ARITHMETIC_VERSION = 2

_OLDEST = (8, 0)
# The interpreter may copy every tensor that a launch names, the whole KV pool included.
_INTERPRETER_BYTES = 1 << 28
# Weights, caches and steps leave this share of the card by default, or this share of what is free if less.
_HEADROOM = 0.1
_HEADROOM_OF_FREE = 0.25
# They always leave this, for CUDA graphs, NCCL and the allocator's fragments.
_LEAST_HEADROOM_BYTES = 1 << 29


class CudaBackend:
    def __init__(self, threads: int | None = None) -> None:
        self._device, architecture, self.description = _find_device()
        self._packer = CpuBackend(threads)
        # The compiler decides the order within a reduction, so its version is part of the arithmetic.
        self.arithmetic = f"cuda{ARITHMETIC_VERSION}.{architecture}.triton{triton.__version__}"

    def free_bytes(self) -> int:
        if self._device.type == "cpu":
            return min(self._packer.free_bytes(), _INTERPRETER_BYTES)
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info()[0])

    def room_for_caches(
        self,
        forward: Callable[[Ops], Rows],
        shapes: Sequence[GroupShape],
        capacity: Capacity,
        demanded: float,
    ) -> int:
        step_bytes = self._measure_step(forward, shapes, capacity)
        free = self.free_bytes() - step_bytes
        total = torch.cuda.mem_get_info()[1]
        usual = free - min(_HEADROOM * total, _HEADROOM_OF_FREE * free)
        # A step of another size may not fit the pieces of memory that the largest has left.
        most = free - _LEAST_HEADROOM_BYTES - step_bytes // 4
        return max(0, int(min(most, max(usual, demanded))))

    def block_bytes(self, shape: GroupShape) -> int:
        return cache.block_bytes(shape) if isinstance(shape, CacheShape) else state.block_bytes(shape)

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        quantization: Quantization,
        gated: bool = False,
        kept: Sequence[range] | None = None,
        widen: Widen | None = None,
    ) -> PackedMatrix:
        return self.place(self._packer.pack(parts, quantization, gated, kept, widen))

    def place(self, matrix: PackedMatrix) -> PackedMatrix:
        try:
            return replace(matrix, data=upload(matrix, self._device))
        except torch.cuda.OutOfMemoryError as error:
            raise SetupError(
                "the weights do not fit the GPU; try --quantization or --tensor-parallel-size"
            ) from error

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> CudaProgram:
        try:
            return CudaProgram(self._device, record(forward, shapes), shapes, blocks)
        except torch.cuda.OutOfMemoryError as error:
            raise SetupError("the caches do not fit the GPU; lower --kv-cache-tokens") from error

    def _measure_step(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], capacity: Capacity
    ) -> int:
        """The memory of a program beside its pools: that of its graphs and of its largest step."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        try:
            self.compile(forward, shapes, [1] * len(shapes)).warm_up(capacity, only_largest=True)
        except torch.cuda.OutOfMemoryError as error:
            raise SetupError(
                f"a step of {capacity.rows:,} tokens and {capacity.spans:,} sequences does not fit the GPU "
                "beside the weights; lower --max-num-batched-tokens or --max-num-seqs"
            ) from error
        torch.cuda.synchronize()
        gc.collect()
        return int(torch.cuda.max_memory_reserved() - before)


def _find_device() -> tuple[Any, str, str]:
    """The device, the name of its architecture, and a description for people."""
    if launching.INTERPRETED:
        return torch.device("cpu"), "interpreter", "CUDA kernels in Triton's interpreter"
    if not torch.cuda.is_available():
        cause = (
            "this PyTorch was built without CUDA"
            if torch.version.cuda is None
            else "no NVIDIA GPU or driver was found"
        )
        raise SetupError(f"--device cuda cannot be used: {cause}")
    name = torch.cuda.get_device_name()
    capability = torch.cuda.get_device_capability()
    if capability < _OLDEST:
        raise SetupError(f"--device cuda needs an Ampere GPU or a later one, and this is a {name}")
    return torch.device("cuda"), f"sm{capability[0]}{capability[1]}", name
