"""A model that reads a whole text in both directions: an embedding, and layers in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from elinvar.backend.base import Ops, Rows
from elinvar.backend.ops.encoder import PoolingMode
from elinvar.model.layers import Embedding, Norm
from elinvar.model.layers.context import Description, Forward, ForwardPass, Scope
from elinvar.model.layers.encoder_sublayer import EncoderLayer
from elinvar.model.layers.head import HeadLayer
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.layers.weights import Weights
from elinvar.model.names import Aliases, no_aliases
from elinvar.model.parallel import WHOLE


class Classifier(NamedTuple):
    """How a family's checkpoints for sequence classification score a text, with one label."""

    mode: PoolingMode
    head: Sequence[HeadLayer]


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """It keeps no state, and is never split. A family builds it from config.json."""

    embedding: Embedding
    layers: Sequence[EncoderLayer]
    norm: Norm | None = None
    max_positions: int
    classifier: Classifier | None = None
    aliases: Aliases = no_aliases
    """Where the checkpoint keeps a tensor, the usual place last. Without any, it has Llama's name."""

    def mixers(self) -> Iterator[Mixer]:
        return (sublayer.mixer for layer in self.layers for sublayer in layer)

    def describe(self) -> Description:
        return {
            "kind": "encoder",
            "embedding": self.embedding.describe(),
            "layers": [[sublayer.describe() for sublayer in layer] for layer in self.layers],
            "norm": self.norm and self.norm.describe(),
            "max_positions": self.max_positions,
        }

    def load(self, weights: Weights, first_only: bool) -> Callable[[Ops], Rows]:
        """The function gives each token's row, or with `first_only` that of each text's first token."""
        scope = Scope(weights, WHOLE)
        embed = self.embedding.load(scope, self.embedding.load_table(scope))
        sublayers = self._load_sublayers(scope, first_only)
        norm = self.norm.load(scope) if self.norm else None

        def forward(ops: Ops) -> Rows:
            run = ForwardPass(ops, None)
            x = embed(run)  # [tokens, hidden]
            for sublayer in sublayers:
                x = sublayer(run, x)
            return norm(run, x, None) if norm else x

        return forward

    def _load_sublayers(self, scope: Scope, first_only: bool) -> list[Forward]:
        count = len(self.layers)
        loaded = []
        for index, (attention, mlp) in enumerate(self.layers):
            in_layer = replace(scope.within(f"model.layers.{index}"), is_early=index < count // 8)
            loaded.append(attention.load(replace(in_layer, first_only=first_only and index == count - 1)))
            loaded.append(mlp.load(in_layer))
        return loaded
