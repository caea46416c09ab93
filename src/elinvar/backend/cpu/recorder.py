"""Records a forward pass into a C++ program, so that a step costs one call and not hundreds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeAlias, cast

from elinvar.backend.base import Activation, Attention, CacheShape, Collective, Floats, PackedMatrix, Rows
from elinvar.backend.cpu import _kernels
from elinvar.backend.cpu.panels import stored_bias, stored_outputs

Exchange: TypeAlias = tuple[int | None, int, Callable[[Floats], Floats]]
"""What Python does at a pause: it fills a slot from another, or from nothing but its own shape."""


@dataclass(frozen=True, eq=False)
class _Value:
    width: int
    outputs_only: bool = False
    fanout: int = 1


class Recorder:
    """Implements `Ops` by noting each call."""

    def __init__(self, program: _kernels.Program, shapes: Sequence[CacheShape]) -> None:
        self._program = program
        self._shapes = shapes
        self._calls: list[tuple[Any, _Value, tuple[object, ...]]] = []
        self._exchanges: list[Exchange] = []

    def embed(self, table: PackedMatrix, scale: float = 1.0, positions: PackedMatrix | None = None) -> Rows:
        return self._note(
            self._program.embed, _Value(table.inputs), _bind(table), scale, positions and _bind(positions)
        )

    def norm(
        self,
        x: Rows,
        weight: Floats,
        epsilon: float,
        bias: Floats | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        return self._note(self._program.norm, _like(x, x.width), x, residual, weight, bias, epsilon)

    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
    ) -> Rows:
        bias = None if bias is None else stored_bias(bias, matrix)
        layer = [_bind(matrix)], bias, matrix.gated, _kernels.Activation[activation]
        return self._note(self._program.linear, _like(x, matrix.outputs), x, None, residual, *layer)

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        return self._note(self._program.soft_cap, _like(x, x.width), x, cap)

    def route(self, logits: Rows, top_k: int, normalized: bool) -> Rows:
        return self._note(self._program.route, _like(logits, 2 * top_k), logits, normalized)

    def expert_linear(
        self, x: Rows, routes: Rows, matrices: Sequence[PackedMatrix], activation: Activation = "none"
    ) -> Rows:
        out = replace(_like(x, matrices[0].outputs), fanout=routes.width // 2)
        layer = (
            [_bind(matrix) for matrix in matrices],
            None,
            matrices[0].gated,
            _kernels.Activation[activation],
        )
        return self._note(self._program.linear, out, x, routes, None, *layer)

    def mix_experts(self, results: Rows, routes: Rows, residual: Rows | None = None) -> Rows:
        return self._note(self._program.mix_experts, _like(routes, results.width), results, routes, residual)

    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        return self._note(self._program.rotary_angles, _Value(2 * len(frequencies)), frequencies, scale)

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        return self._note(
            self._program.attention,
            _Value(layer.heads * self._shapes[layer.group].head_dim),
            qkv,
            angles,
            layer,
        )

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
        unused: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, (operation, out, arguments) in enumerate(self._calls):
            kind = astuple(out)
            slots[out] = unused[kind].pop() if unused[kind] else self._program.add_slot(*kind)
            operation(slots[out], *(slots[a] if isinstance(a, _Value) else a for a in arguments))
            for value in {a for a in arguments if isinstance(a, _Value) and last_reader.get(a) == index}:
                unused[astuple(value)].append(slots[value])
        return slots[result], self._exchanges

    def _pause(self, target: int, source: int | None, exchange: Callable[[Floats], Floats]) -> None:
        self._program.pause()
        self._exchanges.append((source, target, exchange))

    def _note(self, operation: Any, out: _Value, *arguments: object) -> _Value:
        self._calls.append((operation, out, arguments))
        return out


def _like(x: Rows, width: int) -> _Value:
    return replace(cast(_Value, x), width=width)


def _bind(matrix: PackedMatrix) -> _kernels.Matrix:
    outputs = stored_outputs(matrix.outputs, matrix.gated)
    return _kernels.Matrix(matrix.data, _kernels.WeightFormat[matrix.format], outputs, matrix.inputs)
