"""`Program` on a GPU. A step makes one copy to the device and one back."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from elinvar.backend.base import CacheShape, Floats, Ops, Rows, SampleRequest, SampleResult, Span
from elinvar.backend.cuda import draws as sampler
from elinvar.backend.cuda.batch import BatchLists, BatchShape, TableLimits, arrange, is_decoding
from elinvar.backend.cuda.cache import Cache
from elinvar.backend.cuda.graphs import Graphs
from elinvar.backend.cuda.ops import Constants, CudaOps, Tensor, as_tensor, tile_rows
from elinvar.backend.cuda.staging import Staging
from elinvar.backend.cuda.survey import Survey


class CudaProgram:
    def __init__(
        self, device: Any, forward: Callable[[Ops], Rows], shapes: Sequence[CacheShape], blocks: Sequence[int]
    ) -> None:
        self._forward = forward
        self._survey = Survey()
        forward(cast(Ops, self._survey))
        sharing = [layer.heads // shapes[layer.group].kv_heads for layer in self._survey.layers]
        self._tile_tokens = min(tile_rows(heads) // heads for heads in [1, *sharing])
        self._caches = [Cache(shape, count, device) for shape, count in zip(shapes, blocks, strict=True)]
        self.pools = [cache.memory for cache in self._caches]
        self._limits = [
            TableLimits(count, {layer.window for layer in self._survey.layers if layer.group == group})
            for group, count in enumerate(blocks)
        ]
        self._constants = Constants(device)
        self._staging = Staging(device)
        self.graphs = Graphs() if device.type == "cuda" and not self._survey.uses_collective else None
        self._logits = as_tensor(np.empty((0, 1), np.float32), device)

    def step(
        self, spans: Sequence[Span], draws: Sequence[SampleRequest] = ()
    ) -> tuple[list[int], list[SampleResult]]:
        shape, lists = arrange(spans, self._tile_tokens, self._limits)
        if (
            min(lists.tokens) < 0
            or max(lists.tokens) >= self._survey.vocabulary
            or max(lists.positions) >= self._survey.context
        ):
            raise ValueError("a token id or a position is outside its table")
        *placed, fields, pointed_into = self._staging.send(*lists.flatten(), *sampler.encode(draws))
        if self.graphs and is_decoding(spans):
            logits, faults = self.graphs.run(
                shape, self._staging.words.data_ptr(), lambda: self._run(shape, BatchLists.unflatten(placed))
            )
        else:
            logits, faults = self._run(shape, BatchLists.unflatten(placed))
        rows = len(spans) if is_decoding(spans) else len(logits.data)
        self._logits = Tensor(logits.data[:rows], logits.width)
        results = sampler.sample(self._logits.data, logits.width, draws, fields, pointed_into)
        back = torch.cat([faults, results]).cpu().numpy()
        return np.flatnonzero(back[: shape.rows]).tolist(), sampler.decode(draws, back[shape.rows :])

    def sample(self, draws: Sequence[SampleRequest]) -> list[SampleResult]:
        if not draws:
            return []
        results = sampler.sample(
            self._logits.data, self._logits.width, draws, *self._staging.send(*sampler.encode(draws))
        )
        return sampler.decode(draws, results.cpu().numpy())

    def copy_block(self, group: int, source: int, target: int) -> None:
        pool = self.pools[group]
        pool[target] = pool[source]

    def logits(self) -> Floats:
        return np.array(self._logits.data[:, : self._logits.width].cpu().numpy(), np.float32)

    def set_logits(self, logits: Floats) -> None:
        self._logits = as_tensor(logits, self._constants.device)

    def _run(self, shape: BatchShape, lists: BatchLists) -> tuple[Tensor, Any]:
        ops = CudaOps(shape, lists, self._caches, self._constants)
        return cast(Tensor, self._forward(ops)), ops.faults
