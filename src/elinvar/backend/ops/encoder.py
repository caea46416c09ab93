"""Operations over whole texts. Each span must be one, from its first token to its last."""

from typing import Literal, NamedTuple, TypeAlias

from elinvar.backend.graph import Rows, Shape
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.weights import Floats

PoolingMode: TypeAlias = Literal["first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"]


class EncoderAttention(NamedTuple):
    """One layer's attention, in which a token sees those on both sides."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    reach: int | None = None
    """The greatest distance at which a token sees another."""
    query_weight: Floats | None = None
    key_weight: Floats | None = None
    """With these, `[head_dim]`, each head is RMS-normalized before it is rotated."""
    epsilon: float = 0.0
    relative_bias: Floats | None = None
    """`[heads * (2 * r + 1)]`, which is added to the scaled scores. A head's entry `r + d` is for a key
    that is `d` positions after the query, and its two outer entries are for all further ones too."""
    first_only: bool | None = None
    """Whether only each text's first token attends, and has a row in the result."""


class EncoderOps(Recorder):
    def encoder_attention(self, qkv: Rows, angles: Rows | None, layer: EncoderAttention) -> Rows:
        """Rotates the first `angles.width` dimensions of queries and keys, and attends. It keeps nothing.

        `qkv` is `[tokens, (heads + 2 * kv_heads) * head_dim]`.
        """
        shape = Shape(layer.heads * layer.head_dim, outputs_only=bool(layer.first_only))
        layer = layer._replace(scale=float(layer.scale), epsilon=float(layer.epsilon))
        return self._add("encoder_attention", shape, {"qkv": qkv, "angles": angles}, **layer._asdict())

    def pool(self, x: Rows, mode: PoolingMode) -> Rows:
        """One output row for each text. All modes but `first` and `last` leave out `Span.unpooled`."""
        return self._add("pool", Shape(x.width, outputs_only=True), {"x": x}, mode=mode)

    def add_token_types(self, x: Rows, table: Floats) -> Rows:
        """Adds the first row of a flattened `[types, width]`, or from `Span.pair_start` on, the second."""
        return self._add("add_token_types", x.shape, {"x": x}, table=table)
