"""An embedder or a reranker: a backbone, a pooling of each text's rows, and a head."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

from elinvar.backend.base import AttentionDtype, Collective, GroupShape, KvDtype, Ops, Rows
from elinvar.backend.ops.encoder import PoolingMode
from elinvar.errors import SetupError
from elinvar.model.cache_spec import CacheSpec
from elinvar.model.decoder import Decoder, ModelForward
from elinvar.model.encoder import Encoder
from elinvar.model.layers.context import Description, ForwardPass, Scope
from elinvar.model.layers.head import AnswerLogit, Dense, HeadLayer
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.layers.weights import Weights
from elinvar.model.parallel import WHOLE, Shard
from elinvar.model.pooling_settings import PoolingSettings


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """It has what the worker uses of a `Decoder`, and gives one row for each text in place of logits."""

    backbone: Decoder | Encoder
    modes: Sequence[PoolingMode]
    """Their results are joined in this order. A decoder has only "last"."""
    head: Sequence[HeadLayer]
    settings: PoolingSettings
    subfolders: Mapping[str, str] = field(default_factory=dict)
    """Those that hold the head's weights, by the prefix of their tensors' names."""

    @property
    def is_causal(self) -> bool:
        return isinstance(self.backbone, Decoder)

    @property
    def language_model(self) -> Decoder | None:
        """The backbone, if the score comes from its `lm_head`."""
        reads_logits = any(isinstance(layer, AnswerLogit) for layer in self.head)
        return self.backbone if reads_logits and isinstance(self.backbone, Decoder) else None

    @property
    def vocab_size(self) -> int:
        return self.backbone.embedding.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.backbone.embedding.hidden_size

    @property
    def max_positions(self) -> int:
        """The most that `settings.max_length` could be."""
        return self.backbone.max_positions

    @property
    def caches(self) -> list[CacheSpec]:
        return self.backbone.caches if isinstance(self.backbone, Decoder) else []

    @property
    def layer_parameters(self) -> int:
        return sum(mixer.parameters for mixer in self.mixers())

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def unquantized_parameters(self) -> int:
        """Those of the positions and of the dense layers."""
        dense = sum(layer.inputs * layer.outputs for layer in self.head if isinstance(layer, Dense))
        return self.backbone.embedding.learned_positions * self.hidden_size + dense

    def mixers(self) -> Iterator[Mixer]:
        return self.backbone.mixers()

    def cache_shapes(
        self, dtype: KvDtype, shard: Shard = WHOLE, max_drafts: int = 0, attention: AttentionDtype = "f32"
    ) -> list[GroupShape]:
        if isinstance(self.backbone, Encoder):
            return []
        return self.backbone.cache_shapes(dtype, shard, max_drafts, attention)

    def check_layout(self, ranks: int, stages: int) -> None:
        if ranks > 1 or stages > 1:
            flag = "--tensor-parallel-size" if ranks > 1 else "--pipeline-parallel-size"
            raise SetupError(f"{flag} is only for models that generate; run replicas of this one instead")

    def describe(self) -> Description:
        """What decides a row, given a text's tokens. `PoolingSettings.describe` has the rest."""
        return {
            "kind": "pooler",
            "backbone": self.backbone.describe(),
            "modes": list(self.modes),
            "head": [layer.describe() for layer in self.head],
        }

    def load(
        self, weights: Weights, shard: Shard, collective: Collective | None, hidden: Collective | None = None
    ) -> ModelForward:
        """The function gives `[texts, dimensions]`, before `settings.normalize` or `settings.sigmoid`."""
        self.check_layout(shard.ranks, shard.stages)
        if isinstance(self.backbone, Decoder):
            backbone = self.backbone.load(weights, WHOLE, None, headless=True)
        else:
            backbone = self.backbone.load(weights, first_only=list(self.modes) == ["first"])
        head = [layer.load(Scope(weights, WHOLE)) for layer in self.head]

        def forward(ops: Ops) -> Rows:
            x = backbone(ops)
            if not x.shape.outputs_only:
                x = reduce(ops.join_columns, [ops.pool(x, mode) for mode in self.modes])
            run = ForwardPass(ops, None)
            for layer in head:
                x = layer(run, x)
            return x

        return forward


Model: TypeAlias = Decoder | Pooler
"""What is served."""
