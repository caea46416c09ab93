"""`Ops` for one batch. Each call launches its kernels at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from elinvar.backend.base import Activation, Attention, Collective, Floats, PackedMatrix, Rows
from elinvar.backend.cpu.panels import stored_bias
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.batch import BatchLists, BatchShape
from elinvar.backend.cuda.cache import Cache, block_bytes, padded_head, page_bytes
from elinvar.backend.cuda.kernels import attention, experts, linear, rows
from elinvar.backend.cuda.matrix import padded

_TILE = 1024
_NO_WINDOW = 1 << 24
_SHARED = {"q8_0": 32, "q4_0": 32}


@dataclass(frozen=True)
class Tensor:
    data: Any
    """float32, with its rows padded to multiples of 64. Nothing reads the padding."""
    width: int

    @property
    def stride(self) -> int:
        return padded(self.width)


def tile_rows(group: int) -> int:
    """Of attention: tokens times the query heads that share a KV head."""
    return max(32, int(next_power_of_2(group)))


class Constants:
    """Small arrays, each copied to the device once, and so not while a graph is captured."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._known: dict[bytes, Any] = {}

    def __call__(self, array: Any) -> Any:
        if array is None:
            return None
        if (key := array.dtype.char.encode() + array.tobytes()) not in self._known:
            self._known[key] = torch.from_numpy(np.pad(array, (0, -len(array) % 64))).to(self.device)
        return self._known[key]


class CudaOps:
    def __init__(
        self, shape: BatchShape, lists: BatchLists, caches: Sequence[Cache], constants: Constants
    ) -> None:
        self.faults = torch.zeros(shape.rows, dtype=torch.int32, device=constants.device)
        self._shape = shape
        self._lists = lists
        self._caches = caches
        self._constants = constants

    def embed(self, table: PackedMatrix, scale: float = 1.0, positions: PackedMatrix | None = None) -> Rows:
        def look_up(ids: Any, matrix: PackedMatrix, scale: float, addend: Any) -> Tensor:
            out, (weights, scales, _) = self._new(self._shape.rows, matrix.inputs), matrix.data
            arguments = ids, weights, scales, addend, out.data, scale, len(weights)
            launching.launch(
                linear.embed,
                (len(out.data), cdiv(out.stride, linear.RUN.value)),
                *arguments,
                INPUTS=out.stride,
                FORMAT=matrix.format,
            )
            return out

        return look_up(
            self._lists.tokens,
            table,
            float(scale),
            positions and look_up(self._lists.positions, positions, 1.0, None).data,
        )

    def norm(
        self,
        x: Rows,
        weight: Floats,
        epsilon: float,
        bias: Floats | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        out = self._new(len(_data(x)), x.width)
        arguments = (
            _data(x),
            self._constants(weight),
            self._constants(bias),
            _data(residual),
            out.data,
            epsilon,
        )
        launching.launch(
            rows.norm,
            (len(out.data),),
            *arguments,
            WIDTH=x.width,
            STRIDE=out.stride,
            TILE=next_power_of_2(x.width),
            num_warps=8,
        )
        return out

    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
    ) -> Rows:
        added = None if bias is None else self._constants(stored_bias(bias, matrix))
        return self._multiply(x, [matrix], activation, None, added, _data(residual))

    def expert_linear(
        self, x: Rows, routes: Rows, matrices: Sequence[PackedMatrix], activation: Activation = "none"
    ) -> Rows:
        return self._multiply(x, matrices, activation, routes, None, None)

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        out = self._new(len(_data(x)), x.width)
        launching.launch(
            rows.soft_cap,
            (len(out.data), cdiv(out.stride, _TILE)),
            _data(x),
            out.data,
            float(cap),
            STRIDE=out.stride,
            TILE=_TILE,
        )
        return out

    def route(self, logits: Rows, top_k: int, normalized: bool) -> Rows:
        out, stride = self._new(len(_data(logits)), 2 * top_k), padded(logits.width)
        sizes = {
            "EXPERTS": logits.width,
            "CHOSEN": top_k,
            "LOGIT_STRIDE": stride,
            "ROUTE_STRIDE": out.stride,
            "TILE": next_power_of_2(stride),
        }
        launching.launch(
            experts.route, (len(out.data),), _data(logits), out.data, NORMALIZED=normalized, **sizes
        )
        return out

    def mix_experts(self, results: Rows, routes: Rows, residual: Rows | None = None) -> Rows:
        out = self._new(len(_data(routes)), results.width)
        arguments = _data(results), _data(routes), _data(residual), out.data
        launching.launch(
            experts.mix_experts,
            (len(out.data), cdiv(out.stride, _TILE)),
            *arguments,
            **_route_sizes(routes),
            STRIDE=out.stride,
            TILE=_TILE,
        )
        return out

    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        out, count = self._new(self._shape.rows, 2 * len(frequencies)), len(frequencies)
        arguments = self._lists.positions, self._constants(frequencies), out.data, float(scale)
        launching.launch(
            rows.rotary_angles,
            (len(out.data),),
            *arguments,
            COUNT=count,
            STRIDE=out.stride,
            TILE=next_power_of_2(count),
        )
        return out

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        cache, shape, lists, (count, _, tiles, splits) = (
            self._caches[layer.group],
            self._caches[layer.group].shape,
            self._lists,
            self._shape,
        )
        heads, dims, window = layer.heads, padded_head(shape), layer.window or _NO_WINDOW
        out, head_tiles = self._new(count, heads * shape.head_dim), cdiv(heads, attention.HEADS_IN_TILE.value)
        queries = out.data.new_empty((count, heads, dims), dtype=torch.float16)
        parts, statistics = (out.data.new_empty((count, heads, splits, size)) for size in (dims, 2))
        pages = lists.positions, lists.table_starts[layer.group], lists.tables, cache.items, cache.scales
        first_page, rotated, group = (
            layer.layer * shape.kv_heads,
            angles.width if angles else 0,
            heads // shape.kv_heads,
        )
        gains = self._constants(layer.query_weight), self._constants(layer.key_weight)
        launching.launch(
            attention.store_heads,
            (count, head_tiles),
            _data(qkv),
            _data(angles),
            *gains,
            *pages,
            queries,
            self.faults,
            float(layer.epsilon),
            first_page,
            heads,
            shape.kv_heads,
            block_bytes(shape),
            padded(qkv.width),
            ANGLE_STRIDE=padded(rotated),
            HEAD_DIM=shape.head_dim,
            ROTATED=rotated,
            DIMS=dims,
            PAGE_BYTES=page_bytes(shape),
        )
        launching.launch(
            attention.attend_parts,
            (tiles, shape.kv_heads, splits),
            queries,
            lists.tiles,
            *pages,
            parts,
            statistics,
            float(layer.scale),
            float(layer.cap),
            window,
            first_page,
            heads,
            splits,
            block_bytes(shape),
            GROUP=group,
            ROWS=tile_rows(group),
            DIMS=dims,
            PAGE_BYTES=page_bytes(shape),
            CAPPED=layer.cap > 0,
        )
        arguments = parts, statistics, lists.positions, out.data, window, heads, splits, out.stride
        launching.launch(
            attention.join_parts, (count, head_tiles), *arguments, HEAD_DIM=shape.head_dim, DIMS=dims
        )
        return out

    def output_rows(self, x: Rows) -> Rows:
        return Tensor(_data(x).index_select(0, self._lists.output_rows[: self._shape.outputs]), x.width)

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        return as_tensor(_data(x)[:, start:stop], self._constants.device)

    def all_gather(self, x: Rows, widths: Sequence[int], collective: Collective) -> Rows:
        return as_tensor(collective.all_gather(_data(x)[:, : x.width], widths), self._constants.device)

    def send(self, x: Rows, collective: Collective) -> Rows:
        collective.send(_data(x)[:, : x.width])
        return x

    def receive(self, width: int, collective: Collective) -> Rows:
        return as_tensor(collective.receive(self._shape.rows, width), self._constants.device)

    def _new(self, count: int, width: int) -> Tensor:
        return Tensor(
            torch.empty((count, padded(width)), dtype=torch.float32, device=self._constants.device), width
        )

    def _multiply(
        self,
        x: Rows,
        matrices: Sequence[PackedMatrix],
        activation: Activation,
        routes: Rows | None,
        bias: Any,
        residual: Any,
    ) -> Tensor:
        first, (weights, scales, balance) = matrices[0], matrices[0].data
        tokens, sizes = len(_data(routes or x)), _route_sizes(routes)
        out = self._new(tokens * sizes["CHOSEN"], first.outputs)
        order = counts = offsets = None
        if routes:
            order, counts = (
                self.faults.new_empty((len(matrices), tokens)),
                self.faults.new_empty(len(matrices)),
            )
            offsets = self._constants(_offsets(matrices))
            launching.launch(
                experts.group_by_expert,
                (len(matrices) * bool(tokens),),
                _data(routes),
                order,
                counts,
                tokens,
                **sizes,
                TILE=_TILE,
            )

        count, inputs, shared = (
            len(out.data),
            padded(first.inputs),
            _SHARED.get(first.format, linear.GROUP.value),
        )
        rounded = weights.new_empty((count, inputs), dtype=weights.dtype if scales is None else torch.int8)
        x_scales = None if scales is None else out.data.new_empty((count, inputs // shared))
        launching.launch(
            linear.round_inputs,
            (count, cdiv(inputs, linear.RUN.value)),
            _data(x),
            balance,
            _data(routes),
            offsets,
            rounded,
            x_scales,
            WIDTH=x.width,
            INPUTS=inputs,
            SHARED=shared,
            ROTATED=first.format in ("int8", "int4"),
            COPIES=count // max(1, len(_data(x))),
            **sizes,
        )
        grid = cdiv(tokens, linear.ROWS.value), cdiv(first.outputs, linear.OUTPUTS.value), len(matrices)
        launching.launch(
            linear.multiply,
            grid,
            rounded,
            x_scales,
            weights,
            scales,
            bias,
            residual,
            order,
            counts,
            offsets,
            out.data,
            tokens,
            len(weights),
            out.stride,
            INPUTS=inputs,
            FORMAT=first.format,
            SHARED=shared,
            GATED=int(first.gated),
            # The interpreter's products of bf16 are wrong.
            ACTIVATION=activation,
            WIDEN=first.format == "bf16" and launching.INTERPRETED,
            num_stages=3 if first.format == "f32" else 6,
        )
        return out


def as_tensor(values: Any, device: Any) -> Tensor:
    data = torch.zeros((len(values), padded(values.shape[1])), dtype=torch.float32, device=device)
    data[:, : values.shape[1]] = torch.as_tensor(values)
    return Tensor(data, values.shape[1])


def _data(x: Rows | None) -> Any:
    return x and cast(Tensor, x).data


def _route_sizes(routes: Rows | None) -> dict[str, int]:
    return {
        "CHOSEN": routes.width // 2 if routes else 1,
        "ROUTE_STRIDE": padded(routes.width) if routes else 0,
    }


def _offsets(matrices: Sequence[PackedMatrix]) -> Any:
    """How far each part of each expert lies from the first expert's, in items."""
    if len({matrix.format for matrix in matrices}) > 1:
        raise ValueError("the experts of a layer differ in format")
    distances = [
        0 if part is None else (part.data_ptr() - base.data_ptr()) // base.element_size()
        for matrix in matrices
        for part, base in zip(matrix.data, matrices[0].data, strict=True)
    ]
    return np.array(distances, np.int64)
