"""The operations of backend/ops/ on a GPU. Importing a module here registers those that it has."""

from elinvar.backend.cuda.ops import (
    attention,
    encoder,
    exchanges,
    experts,
    latent,
    linear,
    norm,
    recurrent,
    rows,
)
from elinvar.backend.cuda.step import IMPLEMENTATIONS

__all__ = [
    "IMPLEMENTATIONS",
    "attention",
    "encoder",
    "exchanges",
    "experts",
    "latent",
    "linear",
    "norm",
    "recurrent",
    "rows",
]
