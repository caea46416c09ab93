"""Routes tokens to experts. A route is its experts' indices in rising order, then their weights."""

from typing import Any

import triton
import triton.language as tl

from elinvar.backend.base import Floats
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.math import times_sigmoid
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.step import Step, Tensor, data_of, operation

_TILE = 1024


def route_sizes(routes: Tensor | None) -> dict[str, int]:
    """The constants of a kernel that reads routes. Without routes, each token has one row."""
    if not routes:
        return {"TOP_K": 1, "ROUTE_STRIDE": 0}
    return {"TOP_K": routes.width // 2, "ROUTE_STRIDE": routes.stride}


@triton.jit
def _largest(merits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the `COUNT` largest of a vector. Ties go to the lower index."""
    slots = tl.arange(0, merits.shape[0])
    marked = slots < 0
    for _ in range(COUNT):
        left = tl.where(marked, -float("inf"), merits)
        marked |= slots == tl.min(tl.where(left == tl.max(left), slots, merits.shape[0]))
    return marked


@triton.jit
def _within_best_groups(merits: tl.tensor, GROUP_TILE: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Leaves only the merits in the groups whose two best add up to most."""
    members = tl.reshape(merits, (merits.shape[0] // GROUP_TILE, GROUP_TILE))
    best = tl.max(members, 1)
    is_best = members == best[:, None]
    second = tl.max(tl.where(is_best, -float("inf"), members), 1)
    second = tl.where(tl.sum(is_best.to(tl.int32), 1) > 1, best, second)
    kept = _largest(best + second, TOP_GROUPS)
    return tl.reshape(tl.where(kept[:, None], members, -float("inf")), merits.shape)


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    routes: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    slots = tl.arange(0, TILE)  # Each group is padded to `GROUP_TILE` of them.
    experts = slots // GROUP_TILE * GROUP_SIZE + slots % GROUP_TILE
    exists = (slots < GROUPS * GROUP_TILE) & (slots % GROUP_TILE < GROUP_SIZE)
    merits = tl.load(logits + row * LOGIT_STRIDE + experts, exists, 0.0)
    fault = merits * 0.0
    if SIGMOID:
        shares = times_sigmoid(1.0, merits)
        merits = shares
        if choice_bias is not None:
            merits += tl.load(choice_bias + experts, exists, 0.0)
    # After a fault the route still names experts, and its weights are NaN.
    fault = tl.sum(fault + merits * 0.0)
    merits = tl.where(exists, tl.where(fault == 0.0, merits, 0.0), -float("inf"))
    if not SIGMOID:
        shares = tl.exp(merits - tl.max(merits))
    if TOP_GROUPS < GROUPS:
        merits = _within_best_groups(merits, GROUP_TILE, TOP_GROUPS)
    selected = _largest(merits, TOP_K)

    if NORMALIZED:
        shares /= tl.sum(tl.where(selected, shares, 0.0)) + epsilon
    elif not SIGMOID:
        shares /= tl.sum(shares) + epsilon
    shares *= scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + experts, exists, 0.0)
    at = routes + row * ROUTE_STRIDE + tl.cumsum(selected.to(tl.int32), 0) - 1
    tl.store(at, experts.to(tl.float32), selected)
    tl.store(at + TOP_K, shares + fault, selected)


@operation
def route(
    step: Step,
    logits: Tensor,
    top_k: int,
    normalized: bool,
    experts: int | None,
    sigmoid: bool | None,
    choice_bias: Floats | None,
    groups: int | None,
    top_groups: int | None,
    epsilon: float | None,
    scale: float | None,
    expert_scales: Floats | None,
) -> Tensor:
    """csrc/ops/route.cpp describes the settings."""
    groups = groups or 1
    group_size = (experts or logits.width) // groups
    group_tile = triton.next_power_of_2(group_size)
    out = step.empty(logits.count, 2 * top_k)
    launching.launch(
        _route,
        (out.count,),
        logits.data,
        step.constants(choice_bias),
        step.constants(expert_scales),
        out.data,
        epsilon or 0.0,
        1.0 if scale is None else scale,
        NORMALIZED=normalized,
        SIGMOID=bool(sigmoid),
        GROUPS=groups,
        TOP_GROUPS=top_groups or 1,
        GROUP_SIZE=group_size,
        LOGIT_STRIDE=logits.stride,
        GROUP_TILE=group_tile,
        TILE=triton.next_power_of_2(groups) * group_tile,
        num_warps=1,  # Its many reductions then need no barrier.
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
    shared: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    GATE_COLUMN: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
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
    if shared is not None:
        logit = tl.load(gate + row * GATE_STRIDE + GATE_COLUMN)
        share = times_sigmoid(1.0, logit) + logit * 0.0
        total = tl.fma(tl.load(shared + row * STRIDE + columns, inside, 0.0), share, total)
    for slot in tl.static_range(TOP_K):
        weight = tl.load(routes + row * ROUTE_STRIDE + TOP_K + slot)
        total = tl.fma(tl.load(results + (row * TOP_K + slot) * STRIDE + columns, inside, 0.0), weight, total)
    tl.store(out + row * STRIDE + columns, total, inside)


@operation
def mix_experts(
    step: Step,
    results: Tensor,
    routes: Tensor,
    residual: Tensor | None,
    shared: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    out = step.empty(routes.count, results.width)
    launching.launch(
        _mix_experts,
        (out.count, cdiv(out.stride, _TILE)),
        results.data,
        routes.data,
        data_of(residual),
        data_of(shared),
        data_of(gate),
        out.data,
        GATE_COLUMN=gate.width - 1 if gate else 0,
        GATE_STRIDE=gate.stride if gate else 0,
        STRIDE=out.stride,
        TILE=_TILE,
        **route_sizes(routes),
    )
    return out
