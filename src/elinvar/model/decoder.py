"""A causal language model: an embedding, layers in order, a norm and a head."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from elinvar.backend.base import AttentionDtype, CacheSlot, Collective, GroupShape, KvDtype, Ops, Rows
from elinvar.errors import SetupError
from elinvar.model.cache_spec import CacheSpec, PagedKv
from elinvar.model.layers import Embedding, Layer, LmHead, Norm, SelfAttention
from elinvar.model.layers.context import Description, Forward, ForwardPass, Scope
from elinvar.model.layers.mtp import MtpHead
from elinvar.model.layers.per_layer_embedding import PerLayerEmbedding
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.layers.weights import Weights
from elinvar.model.names import Aliases, no_aliases
from elinvar.model.parallel import WHOLE, Shard

ModelForward: TypeAlias = Callable[[Ops], Rows]
"""Issues one shard's operations. The last stage returns the logits."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Everything besides the weights that decides the logits. A family builds it from config.json."""

    embedding: Embedding
    layers: Sequence[Layer]
    norm: Norm
    lm_head: LmHead
    max_positions: int
    per_layer_embedding: PerLayerEmbedding | None = None
    mtp: MtpHead | None = None
    """The head that the family's checkpoints may have, for drafting."""
    aliases: Aliases = no_aliases
    """Where the checkpoint keeps tensors that do not have Llama's names."""
    v1_settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings for version 1 of the fingerprint that the first layer does not show."""

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.embedding.hidden_size

    @property
    def caches(self) -> list[CacheSpec]:
        """Each cache group's spec. Those that keep every position come first, and recurrent ones last."""
        specs = dict.fromkeys(mixer.cache for mixer in self.mixers() if mixer.cache)
        return sorted(specs, key=lambda spec: spec.window > 0 if isinstance(spec, PagedKv) else 2)

    @property
    def layer_parameters(self) -> int:
        return sum(mixer.parameters for mixer in self.mixers())

    @property
    def table_parameters(self) -> int:
        per_layer = self.per_layer_embedding.parameters if self.per_layer_embedding else 0
        return self.vocab_size * self.hidden_size * (1 if self.lm_head.tied else 2) + per_layer

    def mixers(self, shard: Shard = WHOLE) -> Iterator[Mixer]:
        for index in self._own_layers(shard):
            for sublayer in self.layers[index]:
                yield sublayer.mixer

    def cache_shapes(
        self, dtype: KvDtype, shard: Shard = WHOLE, max_drafts: int = 0, attention: AttentionDtype = "f32"
    ) -> list[GroupShape]:
        """A shard's part of each cache group. It may have none of a group's layers."""
        layers = Counter(mixer.cache for mixer in self.mixers(shard))
        return [
            spec.shape(layers[spec], shard, dtype, attention)
            if isinstance(spec, PagedKv)
            else spec.shape(layers[spec], shard, max_drafts)
            for spec in self.caches
        ]

    def check_layout(self, ranks: int, stages: int) -> None:
        tightest = min(self.caches, key=lambda spec: spec.units)
        if ranks > tightest.units:
            raise SetupError(
                f"--tensor-parallel-size is {ranks}, but the model has only {tightest.units} "
                f"{tightest.unit_name} to share out"
            )
        if stages > len(self.layers):
            raise SetupError(
                f"--pipeline-parallel-size is {stages}, but the model has only {len(self.layers)} layers"
            )
        if stages > (most := self._first_shared_layer + 1):
            raise SetupError(
                f"--pipeline-parallel-size is {stages}, but can be at most {most}: the layers from "
                f"{most - 1} on share keys and values, so they must be in one stage"
            )

    def describe(self) -> Description:
        description: Description = {
            "kind": "decoder",
            "embedding": self.embedding.describe(),
            "layers": [[sublayer.describe() for sublayer in layer] for layer in self.layers],
            "norm": self.norm.describe(),
            "lm_head": self.lm_head.describe(),
            "max_positions": self.max_positions,
        }
        if self.per_layer_embedding:
            description["per_layer_embedding"] = self.per_layer_embedding.describe()
        return description

    def load(
        self,
        weights: Weights,
        shard: Shard,
        collective: Collective | None,
        hidden: Collective | None = None,
        headless: bool = False,
    ) -> ModelForward:
        """Loads one shard. The last stage has the head, and the first the embedding.

        With per-layer embeddings every stage has the embedding, since they are computed from it.
        `hidden` is sent every token's row after the last norm, so the last layer cannot skip any.
        If `headless`, the output rows after the last norm are returned in place of logits.
        """
        scope = Scope(weights, shard)
        sublayers = self._load_sublayers(scope, prunes=shard.is_last and not hidden)
        prepare_layer_inputs = self.per_layer_embedding.load(scope) if self.per_layer_embedding else None
        table = self.embedding.load_table(scope) if shard.is_first or prepare_layer_inputs else None
        embed = self.embedding.load(scope, table) if table else None
        norm = self.norm.load(scope) if shard.is_last else None
        lm_head = self.lm_head.load(scope, self.embedding, table) if shard.is_last and not headless else None
        has_state = any(mixer.cache for mixer in self.mixers(shard))

        def forward(ops: Ops) -> Rows:
            run = ForwardPass(ops, collective)
            embedded = embed(run) if embed else None  # [tokens, hidden]
            if embedded and prepare_layer_inputs:
                prepare_layer_inputs(run, embedded)
            x = embedded if embedded and shard.is_first else ops.receive(self.hidden_size, run.collective)
            if shard.is_last and not has_state and not hidden:
                x = ops.output_rows(x)
            for sublayer in sublayers:
                x = sublayer(run, x)
            if norm and lm_head and hidden:
                return lm_head(run, ops.output_rows(ops.send(norm(run, x, None), hidden)))
            if norm and lm_head:
                return lm_head(run, norm(run, x, None))  # [output rows, vocabulary]
            if norm:
                return norm(run, x, None)  # [output rows, hidden]
            return ops.send(x, run.collective)

        return forward

    @property
    def _first_shared_layer(self) -> int:
        """The first layer whose keys and values another reads, or else the last layer."""
        sources = (mixer.kv_source for mixer in self.mixers() if isinstance(mixer, SelfAttention))
        return min((index for index in sources if index is not None), default=len(self.layers) - 1)

    def _own_layers(self, shard: Shard) -> range:
        """Stages have equal shares, but the last has all layers that share keys and values."""
        count = len(self.layers)
        if shard.stages == 1:
            return range(count)
        shared = self._first_shared_layer
        if replace(shard, stage=shard.stages - 1).layers(count).start <= shared:
            return shard.layers(count)
        return (
            range(shared, count) if shard.is_last else replace(shard, stages=shard.stages - 1).layers(shared)
        )

    def _load_sublayers(self, scope: Scope, prunes: bool) -> list[Forward]:
        groups = self.caches
        sizes = Counter(mixer.cache for mixer in self.mixers(scope.shard) if mixer.cache)
        taken: Counter[CacheSpec] = Counter()
        slots: dict[int, CacheSlot] = {}
        scope = replace(scope, earlier_slots=slots)
        loaded = []
        for index in self._own_layers(scope.shard):
            in_layer = replace(scope.within(f"model.layers.{index}"), is_early=index < len(self.layers) // 8)
            for sublayer in self.layers[index]:
                place = in_layer
                if spec := sublayer.mixer.cache:
                    slot = slots[index] = CacheSlot(groups.index(spec), taken[spec])
                    taken[spec] += 1
                    # Once all state is stored, the rows that get no logits have no further use.
                    place = replace(in_layer, slot=slot, outputs_only=prunes and taken == sizes)
                loaded.append(sublayer.load(place))
        return loaded
