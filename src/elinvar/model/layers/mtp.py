"""A multi-token-prediction head: one more layer, which guesses the token after the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from elinvar.backend.base import CacheSlot, Collective, Ops, PackedMatrix, Rows
from elinvar.model.layers.context import Forward, ForwardPass, Scope
from elinvar.model.layers.norm import RmsNorm
from elinvar.model.layers.sublayer import Layer
from elinvar.model.names import renamed
from elinvar.model.parallel import WHOLE


@dataclass(frozen=True)
class MtpHead:
    """`norm(layer(eh_proj([enorm(embedding of a token), hnorm(hidden row of the token before)])))`

    Its tensors go by GLM's names, as those of the layer after the last. It changes no answer, so no
    fingerprint describes it.
    """

    index: int
    layer: Layer
    """Attention, and then a feed-forward network."""
    norm: RmsNorm
    """The pattern of its three further norms."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The starts of names in folders that differ from GLM's, without the layer's prefix."""

    @property
    def prefix(self) -> str:
        return f"model.layers.{self.index}."

    def stored_name(self, name: str) -> str:
        return renamed(name, {self.prefix + ours: stored for ours, stored in self.stored_names.items()})

    def load(
        self, scope: Scope, table: PackedMatrix, lm_head: Forward, port: Collective
    ) -> Callable[[Ops], Rows]:
        """The pass receives a hidden row for each token from `port`, and sends it its own output rows."""
        scope = replace(scope, prefix=self.prefix)
        size = self.norm.size
        enorm, hnorm, norm = (
            replace(self.norm, name=name).load(scope) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        eh_proj = scope.weights.linear({scope.name("eh_proj"): WHOLE.split(size)}, 2 * size)
        attention, feed_forward = self.layer
        sublayers = [
            attention.load(replace(scope, slot=CacheSlot(0, 0), outputs_only=True)),
            feed_forward.load(scope),
        ]

        def forward(ops: Ops) -> Rows:
            run = ForwardPass(ops, None)
            embedded = enorm(run, ops.embed(table), None)
            hidden = hnorm(run, ops.receive(size, port), None)
            x = eh_proj(ops, ops.join_columns(embedded, hidden))  # [tokens, hidden]
            for sublayer in sublayers:
                x = sublayer(run, x)
            return lm_head(run, ops.send(norm(run, x, None), port))  # [output rows, vocabulary]

        return forward
