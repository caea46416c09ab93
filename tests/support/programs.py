"""Runs single operations of the CPU back end on given rows."""

import numpy as np

from elinvar.backend.base import CacheShape, Span
from elinvar.backend.cpu import CpuBackend


def run_rows(rows, operation, shape=None, backend=None):
    """Feeds `rows` in as an embedding table. Returns the program after `operation(ops, x, backend)`."""
    backend = backend or CpuBackend(2)
    table = backend.pack([np.asarray(rows, np.float32)], "none")
    blocks = len(rows) // 32 + 1
    program = backend.compile(
        lambda ops: operation(ops, ops.embed(table), backend), [shape or CacheShape("f16", 1, 1, 2)], [blocks]
    )
    program.pools[0][:] = 0xFF
    program.faults, _ = program.step(
        [Span(list(range(len(rows))), 0, len(rows), [list(range(blocks))[::-1]])]
    )
    return program


def with_logits(*rows):
    return run_rows(rows, lambda ops, x, backend: x)
