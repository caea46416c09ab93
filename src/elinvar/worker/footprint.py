"""The memory that a model will need, told from its config and its files' headers before it is loaded."""

import math
from typing import NamedTuple

from elinvar.backend.cpu.compiled import block_bytes
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.engine.cache.sizing import POOLING_SPARE_TOKENS, bytes_for_context
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.loading.loader import read_model, weight_bytes
from elinvar.model.pooler import Model, Pooler
from elinvar.request.options import EngineOptions
from elinvar.worker.drafting import MEMORY_SHARE, draft_quantization
from elinvar.worker.runner import max_drafts

# A cache is useful once it holds a sequence of this many tokens, or the model's whole context.
_USEFUL_TOKENS = 4096
# A model is loaded with less only where it would otherwise be refused.
_LEAST_TOKENS = 256
# For what the count of weights leaves out: scales, biases, padding, and matrices that keep more bits.
_MARGIN = 0.05
_MARGIN_BYTES = 2**20


class Footprint(NamedTuple):
    """In bytes. Each cache also meets what the flags demand."""

    weights: int
    least_cache: int
    useful_cache: int
    largest_cache: float
    """The most that it has a use for."""

    @property
    def useful(self) -> int:
        return self.weights + self.useful_cache

    def check(self, budget: int) -> None:
        """Raises unless the model fits alone."""
        if self.weights + self.least_cache <= budget:
            return
        needs = f"its weights need about {_gigabytes(self.weights)}"
        cure = "raise --memory-gb, or use --quantization"
        if self.least_cache:
            needs += f" and its cache at least {_gigabytes(self.least_cache)}"
        if self.weights < budget:
            cure = "raise --memory-gb, or lower --max-model-len or --kv-cache-tokens"
        raise SetupError(f"the model does not fit the memory budget of {_gigabytes(budget)}: {needs}; {cure}")


def footprint_of(folder: ModelFolder, options: EngineOptions) -> Footprint:
    model = read_model(folder, options.max_model_len, options.task)
    weights = weight_bytes(folder, model, options.quantization, options.widen_weights)
    shapes = model.cache_shapes(
        options.kv_cache_dtype, max_drafts=max_drafts(options), attention=options.attention
    )
    sizes = [block_bytes(shape) for shape in shapes]
    longest = model.settings.max_length if isinstance(model, Pooler) else model.max_positions
    context = min(options.max_model_len or longest, longest)

    def cache(tokens: int) -> int:
        """For the context that a flag demands, or else for at most so many tokens of it."""
        held = context if options.max_model_len else min(tokens, context)
        size = bytes_for_context(model.caches, sizes, held, options)
        has_drafter = options.draft_model or options.speculate == "mtp"
        return math.ceil(size / (1 - MEMORY_SHARE)) if has_drafter else size

    largest = math.inf
    if isinstance(model, Pooler):
        largest = bytes_for_context(model.caches, sizes, context + POOLING_SPARE_TOKENS, options)
    weights += _drafter_bytes(weights, model, options)
    weights = math.ceil(weights * (1 + _MARGIN)) + _MARGIN_BYTES
    return Footprint(weights, cache(_LEAST_TOKENS), cache(_USEFUL_TOKENS), largest)


def _drafter_bytes(weights: int, model: Model, options: EngineOptions) -> int:
    if options.draft_model:
        folder = locate(options.draft_model)
        return weight_bytes(folder, read_model(folder, None, "generate"), draft_quantization(folder), False)
    if options.speculate == "mtp" and isinstance(model, Decoder):
        return weights // len(model.layers)
    return 0


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
