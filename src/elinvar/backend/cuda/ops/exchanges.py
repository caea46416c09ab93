"""Operations that move rows between the shards of a model."""

from collections.abc import Sequence

from elinvar.backend.base import Collective
from elinvar.backend.cuda.step import Step, Tensor, as_tensor, operation


@operation
def all_gather(step: Step, x: Tensor, widths: Sequence[int], collective: Collective) -> Tensor:
    return as_tensor(collective.all_gather(x.data[:, : x.width], widths), step.device)


@operation
def send(step: Step, x: Tensor, collective: Collective) -> Tensor:
    collective.send(x.data[:, : x.width])
    return x


@operation
def receive(step: Step, width: int, collective: Collective) -> Tensor:
    return as_tensor(collective.receive(step.shape.rows, width), step.device)
