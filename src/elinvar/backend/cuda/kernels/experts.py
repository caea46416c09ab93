"""Routes tokens to experts. A route is its experts' indices in rising order, then their weights."""

import triton
import triton.language as tl


@triton.jit
def route(
    logits: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, TILE)
    exists = experts < EXPERTS
    scores = tl.load(logits + row * LOGIT_STRIDE + experts, exists, 0.0)
    # After a fault the route still names experts, and its weights are NaN.
    fault = tl.sum(scores * 0.0)
    scores = tl.where(exists, tl.where(fault == 0.0, scores, 0.0), -float("inf"))
    chosen = experts < 0
    for _ in range(CHOSEN):
        left = tl.where(chosen, -float("inf"), scores)
        chosen |= experts == tl.min(tl.where(left == tl.max(left), experts, TILE))
    shares = tl.exp(scores - tl.max(scores))
    if NORMALIZED:
        shares = tl.where(chosen, shares, 0.0)
    at = routes + row * ROUTE_STRIDE + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(at, experts.to(tl.float32), chosen)
    tl.store(at + CHOSEN, shares / tl.sum(shares) + fault, chosen)


@triton.jit(do_not_specialize=["tokens"])
def group_by_expert(
    routes: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program lists one expert's rows, in its own row of `order`."""
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for first in range(0, tokens * CHOSEN, TILE):
        rows = first + tl.arange(0, TILE)
        named = tl.load(routes + rows // CHOSEN * ROUTE_STRIDE + rows % CHOSEN, rows < tokens * CHOSEN, -1.0)
        own = (named == expert).to(tl.int32)
        tl.store(order + expert * tokens + count + tl.cumsum(own, 0) - 1, rows, own > 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit
def mix_experts(
    results: tl.tensor,
    routes: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    ROUTE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = columns < STRIDE, tl.zeros((TILE,), tl.float32)
    if residual is not None:
        total = tl.load(residual + row * STRIDE + columns, inside, 0.0)
    for slot in range(CHOSEN):
        weight = tl.load(routes + row * ROUTE_STRIDE + CHOSEN + slot)
        total += weight * tl.load(results + (row * CHOSEN + slot) * STRIDE + columns, inside, 0.0)
    tl.store(out + row * STRIDE + columns, total, inside)
