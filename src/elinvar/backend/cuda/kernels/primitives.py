"""What kernels ask of the hardware, where chips and the interpreter differ."""

import triton
import triton.language as tl

from elinvar.backend.cuda import launching

INTERPRETED = tl.constexpr(launching.INTERPRETED)
OVERLAPS = tl.constexpr(launching.OVERLAPS)


@triton.jit
def wait_for_inputs() -> None:
    """Waits until the kernels before this one have ended, and lets the next one start.

    Every kernel calls it before it returns, writes, or reads anything but weights.
    """
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to bring lines into the L2 cache, while the kernel before this one still runs."""
    if OVERLAPS:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, which rounds alike everywhere in a tile."""
    if INTERPRETED:
        # Its own product is that of BLAS, which rounds a row according to its place, and misreads bf16.
        total += tl.sum(left.to(total.dtype)[:, :, None] * right.to(total.dtype)[None, :, :], 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    return total
