"""Attention over a paged KV cache."""

from typing import Literal, NamedTuple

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
    value_weight: Floats | None = None
    """With this, `[head_dim]`, each value is RMS-normalized."""
    parts: Literal["qk", "q"] | None = None
    """What a row has, if not queries, keys and values. With `qk` the keys serve as values too. With `q`
    nothing is stored, and the slot is that of an earlier layer."""
    gate: Literal["interleaved", "elements", "heads"] | None = None
    """The result is multiplied by the sigmoids of gates. `interleaved` ones follow each query. The others
    end the row, with one for each of the result's elements or heads."""
    sinks: Floats | None = None
    """`[heads]`: a score that joins the softmax, and has no value."""
    position_beta: float | None = None
    position_period: int | None = None
    """With these, a query is multiplied by `1 + beta * log(1 + position // period)`."""
    outputs_only: bool | None = None
    """Whether only the tokens that get logits attend, and have a row in the result."""
    integer: bool | None = None
    """Whether it multiplies int8s. A layer that reads another's slot follows that one."""


class AttentionOps(Recorder):
    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        """Each position's cosines, then its sines, times `scale`."""
        shape = Shape(2 * len(frequencies))
        return self._add("rotary_angles", shape, {}, frequencies=frequencies, scale=float(scale))

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        """Rotates the first `angles.width` dimensions of queries and keys, stores keys and values, and
        attends to what is stored. `qkv` is `[tokens, (heads + 2 * kv_heads) * head_dim]`."""
        cache = self._cache(layer.group, CacheShape)
        shape = Shape(layer.heads * (cache.latent_dim or cache.head_dim), bool(layer.outputs_only))
        if layer.parts == "q":
            layer = layer._replace(integer=self._is_integer(layer.group, layer.layer))
        layer = layer._replace(
            scale=float(layer.scale),
            cap=float(layer.cap),
            epsilon=float(layer.epsilon),
            position_beta=float(layer.position_beta) if layer.position_beta else None,
        )
        return self._add("attention", shape, {"qkv": qkv, "angles": angles}, **layer._asdict())

    def cache_shape(self, group: int) -> CacheShape:
        return self._cache(group, CacheShape)

    def latent_qk(
        self,
        queries: Rows,
        absorbed: Rows,
        compressed: Rows,
        rotary_dim: int,
        interleaved: bool,
        weight: Floats,
        epsilon: float,
    ) -> Rows:
        """Rows for `attention` over a latent cache: each query and then the key, as `[rotary, latent]`.

        Each head of `queries` ends with its rotary part, and `absorbed` has its latent. `compressed` ends
        with the key's `[latent, rotary]`, of which the latent is RMS-normalized. `interleaved` rotary parts
        have their pairs side by side.
        """
        shape = Shape((absorbed.shape.fanout + 1) * (rotary_dim + absorbed.width))
        inputs = {"queries": queries, "absorbed": absorbed, "compressed": compressed}
        return self._add(
            "latent_qk", shape, inputs, interleaved=bool(interleaved), weight=weight, epsilon=float(epsilon)
        )

    def split_heads(self, x: Rows, heads: int, width: int) -> Rows:
        """A row for each of a token's heads, with the head's first `width` columns."""
        return self._add("split_heads", x.shape._replace(width=width, fanout=heads), {"x": x})

    def join_heads(self, x: Rows) -> Rows:
        """One row for each token, from one for each of its heads."""
        return self._add("join_heads", x.shape._replace(width=x.width * x.shape.fanout, fanout=1), {"x": x})

    def head_routes(self, heads: int, outputs_only: bool) -> Rows:
        """Routes with which `expert_linear` multiplies each head's row by that head's matrix."""
        return self._add("head_routes", Shape(2 * heads, outputs_only), {})

    def _is_integer(self, group: int, layer: int) -> bool | None:
        """Whether the layer that has stored a slot's keys did so for integer attention."""
        earlier = (node.attributes for node in self.nodes if node.op == "attention")
        return next(
            (each["integer"] for each in earlier if (each["group"], each["layer"]) == (group, layer)), None
        )
