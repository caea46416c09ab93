"""The CPU's Gumbel noise: a hash of the seed, the position and the token."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import INTERPRETED
from elinvar.backend.cuda.kernels.sampling.layout import POSITION, SEED

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _split_mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@triton.jit
def _murmur(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _negative_log(x: tl.tensor) -> tl.tensor:
    """The hardware's logarithm is one instruction. Its error, about 2^-22, is that of the sums it enters."""
    if INTERPRETED:
        log2 = tl.log2(x)
    else:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return log2 * -LN_2


@triton.jit
def noise_key(request: tl.tensor) -> tl.tensor:
    low = tl.load(request + SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(request + SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    position = tl.load(request + POSITION).to(tl.uint64)
    return _split_mix(_split_mix((high << 32 | low) + GOLDEN) + position * GOLDEN)


@triton.jit
def gumbel_noise(ids: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _murmur(_murmur(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * (1 / 2147483648), 0.99999994)
    # -log(1 - u) is 2 atanh(s), whose series keeps the precision of a small u.
    s = u / (2.0 - u)
    square = s * s
    series = tl.fma(tl.fma(tl.fma(square * (2 / 9) + 2 / 7, square, 2 / 5), square, 2 / 3), square, 2.0)
    return _negative_log(tl.where(u < 0.25, s * series, _negative_log(1.0 - u)))
