"""Records a forward pass into a C++ program, so that a step costs one call and not hundreds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from elinvar.backend.base import Collective, Floats, PackedMatrix, Rows
from elinvar.backend.cpu import _kernels

Exchange: TypeAlias = tuple[int | None, int, Callable[[Floats], Floats]]
"""What Python does at a pause: it fills a slot from another, or from nothing but its own shape."""


@dataclass(frozen=True, eq=False)
class _Value:
    width: int
    outputs_only: bool = False


def stored_outputs(outputs: int, gated: bool) -> int:
    """Rows of a packed matrix: a gated one has whole panels, half gates and half values."""
    return 2 * outputs + -2 * outputs % _kernels.PANEL if gated else outputs


class Recorder:
    """Implements `Ops` by noting each call."""

    def __init__(self, program: _kernels.Program, head_dim: int) -> None:
        self._program = program
        self._head_dim = head_dim
        self._calls: list[tuple[Any, _Value, tuple[object, ...]]] = []
        self._exchanges: list[Exchange] = []

    def embed(self, table: PackedMatrix) -> Rows:
        return self._note(self._program.embed, _Value(table.inputs), _bind(table))

    def rms_norm(self, x: Rows, gain: Floats, epsilon: float) -> Rows:
        return self._note(self._program.rms_norm, _like(x, x.width), x, gain, epsilon)

    def linear(
        self, x: Rows, matrix: PackedMatrix, bias: Floats | None = None, residual: Rows | None = None
    ) -> Rows:
        if matrix.gated and bias is not None:
            run = _kernels.PANEL // 2
            halves = np.pad(bias.reshape(2, -1), ((0, 0), (0, -matrix.outputs % run)))
            bias = halves.reshape(2, -1, run).swapaxes(0, 1).ravel()
        out = _like(x, matrix.outputs)
        return self._note(self._program.linear, out, x, residual, _bind(matrix), bias, matrix.gated)

    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        return self._note(self._program.rotary_angles, _Value(2 * len(frequencies)), frequencies, scale)

    def attention(self, qkv: Rows, angles: Rows, layer: int, heads: int, scale: float) -> Rows:
        out = _Value(heads * self._head_dim)
        return self._note(self._program.attention, out, qkv, angles, layer, heads, scale)

    def output_rows(self, x: Rows) -> Rows:
        return self._note(self._program.output_rows, _Value(x.width, outputs_only=True), x)

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        return self._note(self._pause, _like(x, stop - start), x, lambda rows: rows[:, start:stop])

    def all_gather(self, x: Rows, widths: Sequence[int], collective: Collective) -> Rows:
        return self._note(
            self._pause, _like(x, sum(widths)), x, lambda rows: collective.all_gather(rows, widths)
        )

    def send(self, x: Rows, collective: Collective) -> Rows:
        def pass_on(rows: Floats) -> Floats:
            collective.send(rows)
            return rows

        return self._note(self._pause, _like(x, x.width), x, pass_on)

    def receive(self, width: int, collective: Collective) -> Rows:
        return self._note(self._pause, _Value(width), None, lambda rows: collective.receive(*rows.shape))

    def finish(self, result: Rows) -> tuple[int, list[Exchange]]:
        """Writes the calls into the program. Returns the slot of `result`, and each pause's work.

        A value's slot is reused after its last reader, so all layers share a few warm buffers.
        """
        last_reader: dict[object, int] = {
            argument: index
            for index, (_, _, arguments) in enumerate(self._calls)
            for argument in arguments
            if isinstance(argument, _Value) and argument is not result
        }
        slots: dict[object, int] = {}
        unused: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for index, (operation, out, arguments) in enumerate(self._calls):
            kind = (out.width, out.outputs_only)
            slots[out] = unused[kind].pop() if unused[kind] else self._program.add_slot(*kind)
            operation(slots[out], *(slots[a] if isinstance(a, _Value) else a for a in arguments))
            for value in {a for a in arguments if isinstance(a, _Value) and last_reader.get(a) == index}:
                unused[value.width, value.outputs_only].append(slots[value])
        return slots[result], self._exchanges

    def _pause(self, target: int, source: int | None, exchange: Callable[[Floats], Floats]) -> None:
        self._program.pause()
        self._exchanges.append((source, target, exchange))

    def _note(self, operation: Any, out: _Value, *arguments: object) -> _Value:
        self._calls.append((operation, out, arguments))
        return out


def _like(x: Rows, width: int) -> _Value:
    return _Value(width, cast(_Value, x).outputs_only)


def _bind(matrix: PackedMatrix) -> _kernels.Matrix:
    outputs = stored_outputs(matrix.outputs, matrix.gated)
    return _kernels.Matrix(matrix.data, _kernels.WeightFormat[matrix.format], outputs, matrix.inputs)
