"""`Backend` on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar import system
from elinvar.backend.base import GroupShape, Ops, PackedMatrix, Quantization, Rows
from elinvar.backend.cpu import _kernels, memory
from elinvar.backend.cpu.compiled import block_bytes
from elinvar.backend.cpu.isa import choose_kernel_set
from elinvar.backend.cpu.numa import place_stripes, plan_teams, start_teams
from elinvar.backend.cpu.program import CpuProgram
from elinvar.backend.ops import record
from elinvar.backend.weights import PANEL, Widen, stored_outputs

# Raise this whenever a change alters any bit of any answer, and renew the golden digests.
ARITHMETIC_VERSION = 1

_FLOAT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Gemma 4's table of per-layer embeddings would be 9 GB of floats, and this many of its rows are 73 MB.
_WIDENED_ROWS = 32 * PANEL


class CpuBackend:
    arithmetic = f"cpu{ARITHMETIC_VERSION}"

    def __init__(self, threads: int | None = None) -> None:
        threads = threads or system.usable_cores()
        kernel_set = choose_kernel_set()
        noun = "thread" if threads == 1 else "threads"
        self.description = f"{kernel_set} kernels on {threads} {noun}"
        teams = plan_teams(threads, system.numa_nodes())
        if teams:
            self.description += f" in {len(teams)} NUMA nodes"
            self._device = start_teams(kernel_set, teams)
            self._arena = memory.Arena(functools.partial(place_stripes, self._device, teams))
        else:
            self._device = _kernels.Device(kernel_set, threads)
            self._arena = memory.Arena()

    def free_bytes(self) -> int:
        return system.available_memory()

    def block_bytes(self, shape: GroupShape) -> int:
        return block_bytes(shape)

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        quantization: Quantization,
        gated: bool = False,
        kept: Sequence[range] | None = None,
        widen: Widen | None = None,
    ) -> PackedMatrix:
        if widen and quantization == "int8" and len(parts) == 1:
            return self._pack_in_runs(parts[0][kept[0].start : kept[0].stop] if kept else parts[0], widen)
        if widen:
            parts = [widen(part) for part in parts]
        source = _source_format(parts[0].dtype)
        target = source if quantization == "none" else quantization
        inputs = parts[0].shape[1] * _kernels.source_block_weights(source)
        whole = [np.require(part, requirements=("C", "A")).view(np.uint8) for part in parts]  # [rows, bytes]
        rows = [part[own.start : own.stop] for part, own in zip(whole, kept, strict=True)] if kept else whole
        outputs = len(rows[0]) if gated else sum(map(len, rows))
        data = self._arena.take(_kernels.matrix_bytes(target, stored_outputs(outputs, gated), inputs))
        self._device.pack(rows, whole, source, inputs, gated, target, data)
        return PackedMatrix(data, target, outputs, inputs, gated)

    def place(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> CpuProgram:
        return CpuProgram(self._device, record(forward, shapes), shapes, blocks)

    def _pack_in_runs(self, stored: NDArray[Any], widen: Widen) -> PackedMatrix:
        """Quantizes to int8, whose panels do not depend on each other."""
        inputs = widen(stored[:1]).shape[1]
        data = self._arena.take(_kernels.matrix_bytes("int8", len(stored), inputs))
        run_bytes = _kernels.matrix_bytes("int8", _WIDENED_ROWS, inputs)
        for index, start in enumerate(range(0, len(stored), _WIDENED_ROWS)):
            rows = [np.ascontiguousarray(widen(stored[start : start + _WIDENED_ROWS])).view(np.uint8)]
            out = data[index * run_bytes : (index + 1) * run_bytes]
            self._device.pack(rows, rows, "f32", inputs, False, "int8", out)
        return PackedMatrix(data, "int8", len(stored), inputs)


def _source_format(dtype: np.dtype[Any]) -> str:
    """The weight format that keeps the values of a checkpoint's array."""
    return dtype.names[0].lower() if dtype.names else _FLOAT_FORMATS[dtype.name]
