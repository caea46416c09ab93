"""Attention over a paged KV cache."""

from typing import NamedTuple

from elinvar.backend.graph import Rows, Shape
from elinvar.backend.ops.recorder import Recorder
from elinvar.backend.spans import CacheShape
from elinvar.backend.weights import Floats


class Attention(NamedTuple):
    """One layer's attention."""

    group: int
    """Its cache group."""
    layer: int
    """Its slot within the group's pool."""
    heads: int
    scale: float
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""
    cap: float = 0.0
    """If not 0, scores become `cap * tanh(score / cap)`."""
    query_weight: Floats | None = None
    key_weight: Floats | None = None
    """With these, `[head_dim]`, each head is RMS-normalized before it is rotated."""
    epsilon: float = 0.0


class AttentionOps(Recorder):
    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        """Each position's cosines, then its sines, times `scale`."""
        shape = Shape(2 * len(frequencies))
        return self._add("rotary_angles", shape, {}, frequencies=frequencies, scale=float(scale))

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        """Rotates the first `angles.width` dimensions of queries and keys, stores keys and values, and
        attends to what is stored. `qkv` is `[tokens, (heads + 2 * kv_heads) * head_dim]`."""
        shape = Shape(layer.heads * self._cache(layer.group, CacheShape).head_dim)
        layer = layer._replace(scale=float(layer.scale), cap=float(layer.cap), epsilon=float(layer.epsilon))
        return self._add("attention", shape, {"qkv": qkv, "angles": angles}, **layer._asdict())
