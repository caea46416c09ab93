"""Measures work without a clock, to show that it grows in proportion to an input."""

import sys
import tracemalloc


def work_of(function):
    """The lines that `function` runs, and the bytes that they allocate.

    The bytes show a loop that copies a growing text, which runs no more lines than a linear one.
    """
    lines = 0
    allocated = 0
    held = 0

    def count(frame, event, argument):
        nonlocal lines, allocated, held
        current, peak = tracemalloc.get_traced_memory()
        lines += 1
        allocated += peak - held
        held = current
        tracemalloc.reset_peak()
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return lines, allocated


def assert_linear(prepare, size):
    """`prepare(size)` gives a function, whose work at four times the size is about four times as much."""
    prepare(size)()  # Fills caches.
    small = work_of(prepare(size))
    large = work_of(prepare(4 * size))
    assert all(after < 5 * before for before, after in zip(small, large, strict=True)), (small, large)
