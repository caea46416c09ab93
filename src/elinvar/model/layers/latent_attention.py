"""Multi-head latent attention: all heads' keys and values are projections of one short vector a token."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from elinvar.backend.base import Attention, PackedMatrix, Rows
from elinvar.model.cache_spec import PagedKv
from elinvar.model.layers.context import Description, ForwardPass, ResidualForward, Scope
from elinvar.model.layers.norm import RmsNorm
from elinvar.model.layers.rotary import Rotary
from elinvar.model.names import Source
from elinvar.model.parallel import WHOLE

HEAD_MATRIX = re.compile(r"(?P<attention>.*)\.(?P<kind>[kv])_b_proj\.(?P<head>\d+)\.weight")
"""The names under which it asks for each head's two matrices."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """It runs in the absorbed form, in prefill too, since the two forms round differently.

    A head's key matrix is applied to its query, and its value matrix to its result. So all heads attend to
    the latents themselves, and only those are cached. Ranks split the heads, and each has the whole cache.
    """

    name: str = "self_attn"
    hidden_size: int
    heads: int
    query_rank: int
    """The width that queries are projected through; 0 if they come straight from the input."""
    latent_dim: int
    key_dim: int
    """Of a head's query and key, without the rotary part."""
    value_dim: int
    rotary: Rotary
    interleaved: bool
    """Whether the dimensions that rotate together are neighbours."""
    scale: float
    epsilon: float
    bias: bool = False

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def cache(self) -> PagedKv:
        head_dim = self.rotary_dim + self.latent_dim
        return PagedKv(1, head_dim, latent_dim=self.latent_dim, query_heads=self.heads)

    @property
    def parameters(self) -> int:
        compressing = self.hidden_size * (self.query_rank + self.latent_dim + self.rotary_dim)
        query = (self.query_rank or self.hidden_size) * (self.key_dim + self.rotary_dim)
        head = query + self.latent_dim * (self.key_dim + self.value_dim) + self.value_dim * self.hidden_size
        return compressing + self.heads * head

    @property
    def active_parameters(self) -> int:
        return self.parameters

    @property
    def context_products(self) -> int:
        return self.heads * (2 * self.latent_dim + self.rotary_dim)

    def describe(self) -> Description:
        return {
            "kind": "latent_attention",
            "name": self.name,
            "hidden_size": self.hidden_size,
            "heads": self.heads,
            "query_rank": self.query_rank,
            "latent_dim": self.latent_dim,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "rotary": self.rotary.describe(),
            "interleaved": self.interleaved,
            "scale": self.scale,
            "epsilon": self.epsilon,
            "bias": self.bias,
        }

    def aliases(self, name: str) -> Iterator[Source]:
        """A head's matrix within `kv_b_proj`, which has each head's key rows and then its value rows."""
        if not (found := HEAD_MATRIX.fullmatch(name)):
            return
        rows = (self.key_dim + self.value_dim) * self.heads
        joined = Source(f"{found['attention']}.kv_b_proj.weight", shape=(rows, self.latent_dim))
        start = int(found["head"]) * (self.key_dim + self.value_dim)
        middle = start + self.key_dim
        if found["kind"] == "k":
            yield replace(joined, convert=lambda tensor: tensor[start:middle], transposed=True)
        else:
            yield replace(joined, convert=lambda tensor: tensor[middle : middle + self.value_dim])

    def load(self, scope: Scope) -> ResidualForward:
        scope = scope.within(self.name)
        assert scope.slot
        project = self._load_projections(scope)
        latent_weight = RmsNorm("kv_a_layernorm", self.latent_dim, self.epsilon).load_weight(scope)
        key_matrices = self._load_heads(scope, "k_b_proj", self.latent_dim, self.key_dim)
        value_matrices = self._load_heads(scope, "v_b_proj", self.value_dim, self.latent_dim)
        results = scope.shard.split_heads(self.heads, self.heads * self.value_dim)
        outputs = {scope.name("o_proj"): scope.shard.split(self.hidden_size)}
        o_proj = scope.weights.linear(outputs, results.total, self.bias)
        heads = len(key_matrices)
        attention = Attention(*scope.slot, heads, self.scale, parts="qk", outputs_only=scope.outputs_only)

        def by_head(run: ForwardPass, x: Rows, matrices: list[PackedMatrix]) -> Rows:
            rows = run.ops.split_heads(x, heads, matrices[0].inputs)
            return run.ops.expert_linear(rows, run.ops.head_routes(heads, x.shape.outputs_only), matrices)

        def forward(run: ForwardPass, x: Rows, residual: Rows | None) -> Rows:
            ops = run.ops
            queries, compressed = project(run, x)
            absorbed = by_head(run, queries, key_matrices)  # [tokens * own heads, latent]
            qk = ops.latent_qk(
                queries, absorbed, compressed, self.rotary_dim, self.interleaved, latent_weight, self.epsilon
            )
            mixed = ops.attention(qk, run.angles(self.rotary), attention)  # [tokens, own heads * latent]
            values = ops.join_heads(by_head(run, mixed, value_matrices))  # [tokens, own heads * value_dim]
            return o_proj(ops, run.gather(values, results), residual)

        return forward

    def _load_projections(self, scope: Scope) -> Callable[[ForwardPass, Rows], tuple[Rows, Rows]]:
        """The function gives this rank's queries, and rows that end with the key's latent and rotary part."""
        queries = scope.shard.split_heads(self.heads, self.heads * (self.key_dim + self.rotary_dim))
        modules = {scope.name("q_a_proj"): WHOLE.split(self.query_rank)} if self.query_rank else {}
        modules[scope.name("kv_a_proj_with_mqa")] = WHOLE.split(self.latent_dim + self.rotary_dim)
        # Every head depends on these few outputs.
        compress = scope.weights.linear(modules, self.hidden_size, self.bias, min_bits=8)
        if not self.query_rank:
            q_proj = scope.weights.linear({scope.name("q_proj"): queries}, self.hidden_size)
            return lambda run, x: (q_proj(run.ops, x), compress(run.ops, x))
        q_norm = RmsNorm("q_a_layernorm", self.query_rank, self.epsilon).load(scope)
        q_b_proj = scope.weights.linear({scope.name("q_b_proj"): queries}, self.query_rank)

        def forward(run: ForwardPass, x: Rows) -> tuple[Rows, Rows]:
            compressed = compress(run.ops, x)  # [tokens, query_rank + latent + rotary]
            normed = q_norm(run, run.ops.columns(compressed, 0, self.query_rank), None)
            return q_b_proj(run.ops, normed), compressed

        return forward

    def _load_heads(self, scope: Scope, module: str, outputs: int, inputs: int) -> list[PackedMatrix]:
        """This rank's heads' matrices. It reads them all, so that every rank has the same digests."""
        names = [scope.name(f"{module}.{head}") for head in range(self.heads)]
        loaded = [scope.weights.linear({name: WHOLE.split(outputs)}, inputs, min_bits=8) for name in names]
        return [loaded[head].matrix for head in scope.shard.split_heads(self.heads, self.heads).own]
