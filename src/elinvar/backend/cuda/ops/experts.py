"""Routes tokens to experts. A route is its experts' indices in rising order, then their weights."""

from typing import Any

import triton
import triton.language as tl

from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation

_TILE = 1024


def route_sizes(routes: Tensor | None) -> dict[str, int]:
    """The constants of a kernel that reads routes. Without routes, each token has one row."""
    if not routes:
        return {"TOP_K": 1, "ROUTE_STRIDE": 0}
    return {"TOP_K": routes.width // 2, "ROUTE_STRIDE": routes.stride}


@triton.jit
def _route(
    logits: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    experts = tl.arange(0, TILE)
    exists = experts < EXPERTS
    scores = tl.load(logits + row * LOGIT_STRIDE + experts, exists, 0.0)
    # After a fault the route still names experts, and its weights are NaN.
    fault = tl.sum(scores * 0.0)
    scores = tl.where(exists, tl.where(fault == 0.0, scores, 0.0), -float("inf"))
    selected = experts < 0
    for _ in range(TOP_K):
        left = tl.where(selected, -float("inf"), scores)
        selected |= experts == tl.min(tl.where(left == tl.max(left), experts, TILE))
    shares = tl.exp(scores - tl.max(scores))
    if NORMALIZED:
        shares = tl.where(selected, shares, 0.0)
    at = routes + row * ROUTE_STRIDE + tl.cumsum(selected.to(tl.int32), 0) - 1
    tl.store(at, experts.to(tl.float32), selected)
    tl.store(at + TOP_K, shares / tl.sum(shares) + fault, selected)


@operation
def route(step: Step, logits: Tensor, top_k: int, normalized: bool) -> Tensor:
    out = step.empty(logits.count, 2 * top_k)
    launching.launch(
        _route,
        (out.count,),
        logits.data,
        out.data,
        EXPERTS=logits.width,
        NORMALIZED=normalized,
        LOGIT_STRIDE=logits.stride,
        TILE=triton.next_power_of_2(logits.stride),
        **route_sizes(out),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _group_by_expert(
    routes: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program lists one expert's rows, in its own row of `order`."""
    wait_for_inputs()
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for first in range(0, tokens * TOP_K, TILE):
        rows = first + tl.arange(0, TILE)
        named = tl.load(routes + rows // TOP_K * ROUTE_STRIDE + rows % TOP_K, rows < tokens * TOP_K, -1.0)
        own = (named == expert).to(tl.int32)
        tl.store(order + expert * tokens + count + tl.cumsum(own, 0) - 1, rows, own > 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


def group_by_expert(step: Step, routes: Tensor, experts: int) -> tuple[Any, Any]:
    """Lists each expert's rows, as `[experts, tokens]`, and counts them, as `[experts]`."""
    order = step.faults.new_empty((experts, routes.count))
    counts = step.faults.new_empty(experts)
    if routes.count:
        launching.launch(
            _group_by_expert,
            (experts,),
            routes.data,
            order,
            counts,
            routes.count,
            TILE=_TILE,
            **route_sizes(routes),
        )
    return order, counts


@triton.jit
def _mix_experts(
    results: tl.tensor,
    routes: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < STRIDE
    total = tl.zeros((TILE,), tl.float32)
    if residual is not None:
        total = tl.load(residual + row * STRIDE + columns, inside, 0.0)
    for slot in range(TOP_K):
        weight = tl.load(routes + row * ROUTE_STRIDE + TOP_K + slot)
        total += weight * tl.load(results + (row * TOP_K + slot) * STRIDE + columns, inside, 0.0)
    tl.store(out + row * STRIDE + columns, total, inside)


@operation
def mix_experts(step: Step, results: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
    out = step.empty(routes.count, results.width)
    launching.launch(
        _mix_experts,
        (out.count, triton.cdiv(out.stride, _TILE)),
        results.data,
        routes.data,
        data_of(residual),
        out.data,
        STRIDE=out.stride,
        TILE=_TILE,
        **route_sizes(routes),
    )
    return out
