"""Weights that the recurrent mixers have in common."""

from decimal import Context, Decimal

import numpy as np

from elinvar.backend.base import Floats

_CONTEXT = Context(prec=30, traps=[])


def decay_rates(a_log: Floats) -> Floats:
    """`-exp(A_log)`, computed in decimal, since `exp` differs between machines."""
    with np.errstate(over="ignore"):
        return -np.array([float(_CONTEXT.exp(Decimal(value))) for value in a_log.tolist()], np.float32)
