"""`Backend` and `Program` on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import (
    CacheShape,
    Floats,
    Ops,
    PackedMatrix,
    Quantization,
    Rows,
    SampleRequest,
    SampleResult,
    Span,
    stored_format,
)
from elinvar.backend.cpu import _kernels, machine, memory
from elinvar.backend.cpu.isa import choose_kernel_set
from elinvar.backend.cpu.panels import stored_outputs
from elinvar.backend.cpu.recorder import Recorder

# Raise this whenever a change alters any bit of any answer, and renew the golden digests.
ARITHMETIC_VERSION = 1


class CpuProgram:
    def __init__(
        self,
        device: _kernels.Device,
        forward: Callable[[Ops], Rows],
        shapes: Sequence[CacheShape],
        blocks: Sequence[int],
    ) -> None:
        self.pools = [_new_pool(shape, count) for shape, count in zip(shapes, blocks, strict=True)]
        self._program = _kernels.Program(device)
        for shape, pool in zip(shapes, self.pools, strict=True):
            self._program.add_cache(pool.ravel(), *_layout(shape))
        recorder = Recorder(self._program, shapes)
        self._logits, self._exchanges = recorder.finish(forward(recorder))

    def step(
        self, spans: Sequence[Span], draws: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        faults = self._program.run(spans)
        for source, target, exchange in self._exchanges:
            given = self._program.read(target if source is None else source)
            self._program.write(target, np.ascontiguousarray(exchange(given)))
            faults = self._program.resume()
        return faults, self.sample(draws)

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def sample(self, draws: Sequence[SampleRequest]) -> list[SampleResult]:
        return self._program.sample(self._logits, draws)

    def logits(self) -> Floats:
        return self._program.read(self._logits)

    def set_logits(self, logits: Floats) -> None:
        self._program.replace(self._logits, logits)


class CpuBackend:
    arithmetic = f"cpu{ARITHMETIC_VERSION}"

    def __init__(self, threads: int | None = None) -> None:
        threads = threads or machine.usable_cores()
        kernel_set = choose_kernel_set()
        self.description = f"{kernel_set} kernels on {threads} thread{'s' * (threads > 1)}"
        self._device = _kernels.Device(kernel_set, threads)
        self._arena = memory.Arena()

    def free_bytes(self) -> int:
        return machine.available_memory()

    def block_bytes(self, shape: CacheShape) -> int:
        return _kernels.block_bytes(*_layout(shape))

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        quantization: Quantization,
        gated: bool = False,
        kept: Sequence[range] | None = None,
    ) -> PackedMatrix:
        stored, inputs = stored_format(parts[0])
        source = _kernels.WeightFormat[stored]
        target = source if quantization == "none" else _kernels.WeightFormat[quantization]
        whole = [np.require(part, requirements=("C", "A")).view(np.uint8) for part in parts]
        rows = [part[own.start : own.stop] for part, own in zip(whole, kept, strict=True)] if kept else whole
        outputs = len(rows[0]) if gated else sum(map(len, rows))
        data = self._arena.take(_kernels.matrix_bytes(target, stored_outputs(outputs, gated), inputs))
        self._device.pack(rows, whole, source, inputs, gated, target, data)
        return PackedMatrix(data, target.name, outputs, inputs, gated)

    def place(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[CacheShape], blocks: Sequence[int]
    ) -> CpuProgram:
        return CpuProgram(self._device, forward, shapes, blocks)


def _new_pool(shape: CacheShape, blocks: int) -> NDArray[np.uint8]:
    block_bytes = _kernels.block_bytes(*_layout(shape))
    return memory.reserve(blocks * block_bytes).reshape(blocks, block_bytes)


def _layout(shape: CacheShape) -> tuple[_kernels.KvFormat, int, int, int]:
    return _kernels.KvFormat[shape.dtype], shape.layers, shape.kv_heads, shape.head_dim
