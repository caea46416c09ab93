"""What a part is given: a `Scope` when it is loaded, and a `ForwardPass` when it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from elinvar.backend.base import CacheSlot, Collective, Ops, Rows
from elinvar.model.layers.rotary import Rotary
from elinvar.model.layers.weights import Weights
from elinvar.model.parallel import Shard, Split

Description: TypeAlias = dict[str, Any]
"""A part's settings as JSON, for the fingerprint.

Its keys are written out and never change. A setting that is added later is left out where it
has no effect, so that existing fingerprints stay.
"""


@dataclass(frozen=True)
class Scope:
    """A part's place in the model, and the source of its weights."""

    weights: Weights
    shard: Shard
    prefix: str = ""
    """The start of its tensors' names."""
    is_early: bool = False
    """Whether it is in the first eighth of the layers."""
    slot: CacheSlot | None = None
    outputs_only: bool = False
    """Whether it is the last part with state, which passes on only the rows that get logits."""
    first_only: bool = False
    """Whether it is an encoder's last attention, and passes on only each text's first row."""
    earlier_slots: Mapping[int, CacheSlot] = field(default_factory=dict)
    """Where this shard's earlier layers keep their state, by the layer's index."""

    def name(self, suffix: str) -> str:
        return self.prefix + suffix

    def within(self, module: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{module}.") if module else self


class ForwardPass:
    """The back end's operations, and the values that the layers of one pass share."""

    def __init__(self, ops: Ops, collective: Collective | None) -> None:
        self.ops = ops
        self.layer_input: Callable[[int, Rows], Rows] | None = None
        """With per-layer embeddings: multiplies gates by the embedding for the layer of an index."""
        self._collective = collective
        self._angles: dict[Rotary, Rows] = {}

    @property
    def collective(self) -> Collective:
        assert self._collective, "a model in several shards needs a collective"
        return self._collective

    def own_columns(self, x: Rows, split: Split) -> Rows:
        """This rank's columns of whole rows."""
        return x if split.is_whole else self.ops.columns(x, split.own.start, split.own.stop)

    def gather(self, own: Rows, split: Split) -> Rows:
        """Whole rows, from every rank's columns."""
        return own if split.is_whole else self.ops.all_gather(own, split.sizes, self.collective)

    def angles(self, rotary: Rotary) -> Rows:
        """Each position's cosines and sines, computed once for all layers that rotate alike."""
        if rotary not in self._angles:
            frequencies = np.array(rotary.frequencies, np.float32)
            self._angles[rotary] = self.ops.rotary_angles(frequencies, rotary.scale)
        return self._angles[rotary]


Forward: TypeAlias = Callable[[ForwardPass, Rows], Rows]
"""From whole rows to whole rows."""

ResidualForward: TypeAlias = Callable[[ForwardPass, Rows, Rows | None], Rows]
"""Also adds a residual, in the same operation as its last product."""
