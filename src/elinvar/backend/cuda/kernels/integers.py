"""The arithmetic of the CPU's integer recipes. Inputs are rounded to int8 in runs that share a scale. A
run's int32 sum is exact, and runs are joined in order."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import INTERPRETED

GROUP = tl.constexpr(64)
HALF = tl.constexpr(32)


@triton.jit
def hadamard(groups: tl.tensor) -> tl.tensor:
    """Rotates each row of `[groups, 64]`, in six rounds of sums and differences."""
    is_first = tl.arange(0, 2)[None, :, None] == 0
    x = groups
    for bit in tl.static_range(6):
        x = tl.reshape(x, (groups.numel >> bit + 1, 2, 1 << bit))
        sums = tl.sum(x, 1, keep_dims=True)
        differences = tl.sum(tl.where(is_first, x, -x), 1, keep_dims=True)
        x = tl.where(is_first, sums, differences)
    return tl.reshape(x, groups.shape)


@triton.constexpr_function
def _word(table: tuple[int, ...], index: int) -> int:
    """Four entries as the bytes of an int32."""
    return int.from_bytes(bytes(level % 256 for level in table[4 * index :][:4]), "little", signed=True)


@triton.constexpr_function
def _look_up_four(table: tuple[int, ...], shift: int) -> str:
    """PTX for four bytes at once. `prmt` picks among eight, so each half of the table is tried."""
    words = ["0x" + bytes(level % 256 for level in table[at : at + 4])[::-1].hex() for at in (0, 4, 8, 12)]
    return f"""{{
        .reg .b32 nibbles, index, low, high;
        shr.b32 nibbles, $1, {shift};
        shr.b32 index, $1, {shift + 4};
        lop3.b32 nibbles, nibbles, index, 0x000f000f, 0xe4;
        prmt.b32 nibbles, nibbles, 0, 0x20;
        and.b32 index, nibbles, 0x7777;
        prmt.b32 low, {words[0]}, {words[1]}, index;
        prmt.b32 high, {words[2]}, {words[3]}, index;
        shr.b32 index, nibbles, 1;
        lop3.b32 index, index, 0x4444, 0x3210, 0xea;
        prmt.b32 $0, low, high, index;
    }}"""


@triton.jit
def levels(pairs: tl.tensor, SHIFT: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The integers that the nibbles from bit `SHIFT` on stand for."""
    if INTERPRETED:
        nibbles = pairs.to(tl.int32) >> SHIFT & 15
        low = tl.where(nibbles < 4, _word(LEVELS, 0), _word(LEVELS, 1))
        high = tl.where(nibbles < 12, _word(LEVELS, 2), _word(LEVELS, 3))
        found = (tl.where(nibbles < 8, low, high) >> nibbles % 4 * 8).to(tl.int8)
    else:
        found = tl.inline_asm_elementwise(_look_up_four(LEVELS, SHIFT), "=r,r", [pairs], tl.int8, True, 4)
    return found


@triton.jit
def _add_run(total: tl.tensor, sums: tl.tensor, x_scales: tl.tensor, scales: tl.tensor) -> tl.tensor:
    factors = tl.load(scales).to(tl.float32)[:, None] * tl.load(x_scales)[None, :]
    return tl.fma(sums.to(tl.float32), factors, total)


@triton.jit
def sum_integers(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    STORED: tl.constexpr,
    INPUTS: tl.constexpr,
    LEVELS: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    SCALE_RUN: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`[rows, outputs]`, from pointers to the start of each row and of each output.

    Weights are the left operand, which tensor cores can take from the registers where they are unpacked.
    """
    within = tl.arange(0, HALF)
    total = tl.zeros((weights.shape[0], x.shape[0]), tl.float32)
    for first in tl.range(0, INPUTS // GROUP, STEP // GROUP, num_stages=STAGES):
        for index in tl.static_range(STEP // GROUP):
            group = first + index
            if LEVELS is not None:
                pairs = tl.load(weights[:, None] + group * HALF + within[None, :])
                low = levels(pairs, 0, LEVELS)
                high = levels(pairs, 4, LEVELS)
            else:
                low = tl.load(weights[:, None] + group * GROUP + within[None, :])
                high = tl.load(weights[:, None] + group * GROUP + HALF + within[None, :])
            inputs = x[None, :] + group * GROUP + within[:, None]
            sums = tl.dot(low, tl.load(inputs), out_dtype=tl.int32)
            if SCALE_RUN == HALF:
                total = _add_run(total, sums, x_scales + 2 * group, scales + 2 * group * STORED)
                sums = tl.dot(high, tl.load(inputs + HALF), out_dtype=tl.int32)
                total = _add_run(total, sums, x_scales + 2 * group + 1, scales + (2 * group + 1) * STORED)
            else:
                sums = tl.dot(high, tl.load(inputs + HALF), sums, out_dtype=tl.int32)
                if CHANNEL_SCALES:
                    by_row = tl.broadcast_to(tl.load(x_scales + group)[None, :], total.shape)
                    total = tl.fma(sums.to(tl.float32), by_row, total)
                else:
                    total = _add_run(total, sums, x_scales + group, scales + group * STORED)
    if CHANNEL_SCALES:
        total *= tl.load(scales)[:, None]
    return tl.trans(total)
