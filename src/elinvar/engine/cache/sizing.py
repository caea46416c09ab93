"""Decides how many blocks each cache group gets, and so how long a context can be."""

import bisect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.block_pool import BlockPool
from elinvar.engine.cache.group import CacheGroup, blocks_for, peak_blocks
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.cache.state import StateGroups
from elinvar.engine.cache.state_pool import StatePool
from elinvar.engine.cache.state_sizing import StateMemory, bytes_with_state, plan_state
from elinvar.errors import SetupError
from elinvar.model.cache_spec import CacheSpec, PagedKv
from elinvar.request.options import EngineOptions

_log = logging.getLogger(__name__)

# Unless its size is given, the KV cache takes at most this share of the memory that state leaves free.
_DEFAULT_SHARE = 0.5
# Finished requests stay in whatever of that is free, up to this many tokens, whose keys take some 50 MB.
_MAX_IDLE_TOKENS = 2**22
# A decoder that pools is done with a text in one pass. Beside the longest text it needs room only for
# a step's others, and for the prefixes that they share.
POOLING_SPARE_TOKENS = 4096


class Memory(NamedTuple):
    """What one process of a model has free, and what a block of each group takes there."""

    free_bytes: int
    block_bytes: tuple[int, ...]
    is_budget: bool = False
    """Whether all of `free_bytes` is meant for caches, and not only the default share."""

    def bytes_for(self, blocks: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(blocks, self.block_bytes, strict=True))


@dataclass(frozen=True)
class CachePlan:
    specs: Sequence[CacheSpec]
    blocks: list[int]
    """The size of each group's pool."""
    context: int
    """The longest sequence. One of this length fits every group alone."""
    snapshots: int = 0
    """The most idle snapshots of recurrent state."""

    @property
    def kv_tokens(self) -> int:
        return self.blocks[0] * BLOCK_SIZE if _paged(self.specs) else 0

    def manager(self, options: EngineOptions) -> CacheManager:
        groups = []
        for index, spec in enumerate(_paged(self.specs)):
            size = self.blocks[index]
            peak = peak_blocks(spec.window, options.max_num_batched_tokens, self.context)
            groups.append(CacheGroup(index, BlockPool(size), spec.window, peak))
        state = None
        if recurrent := len(self.specs) - len(groups):
            pool = StatePool(self.blocks[-1], self.snapshots)
            state = StateGroups(recurrent, pool, options.max_num_seqs, options.enable_prefix_caching)
        return CacheManager(groups, options.enable_prefix_caching, state)


def plan_cache(
    specs: Sequence[CacheSpec],
    max_positions: int,
    options: EngineOptions,
    memories: Sequence[Memory],
    is_pooling: bool = False,
) -> CachePlan:
    """The recurrent groups come last in `specs`. They are sized first, and the KV cache in what is left."""
    paged = _paged(specs)
    context = options.max_model_len or max_positions
    if len(paged) == len(specs):
        return _plan_kv(paged, context, options, memories, is_pooling)

    count = len(paged)
    kv_memories = [memory._replace(block_bytes=memory.block_bytes[:count]) for memory in memories]
    least = _least_blocks(paged, options)
    _check_memory(least, kv_memories)
    state_memories = [
        StateMemory(memory.free_bytes, kv.bytes_for(least), sum(memory.block_bytes[count:]))
        for memory, kv in zip(memories, kv_memories, strict=True)
    ]
    state = plan_state(options, state_memories)
    left = [
        kv._replace(free_bytes=kv.free_bytes - state.blocks * memory.block_bytes)
        for kv, memory in zip(kv_memories, state_memories, strict=True)
    ]
    kv_plan = _plan_kv(paged, context, options, left, is_pooling) if paged else CachePlan([], [], context)
    blocks = kv_plan.blocks + [state.blocks] * (len(specs) - count)
    return CachePlan(specs, blocks, kv_plan.context, state.snapshots)


def bytes_for_context(
    specs: Sequence[CacheSpec], block_bytes: Sequence[int], tokens: int, options: EngineOptions
) -> int:
    """The budget in which `plan_cache` finds room for a sequence of so many tokens, and for the flags."""
    paged = _paged(specs)
    peaks = [peak_blocks(spec.window, options.max_num_batched_tokens, tokens) for spec in paged]
    if options.kv_cache_tokens:
        given = blocks_for(options.kv_cache_tokens)
        peaks = [min(given, peak) if spec.window else given for spec, peak in zip(paged, peaks, strict=True)]
    sizes = [peak * size for peak, size in zip(peaks, block_bytes, strict=False)]
    kv_bytes = sum(sizes)
    if any(spec.window for spec in paged) and not (options.kv_cache_tokens or options.max_model_len):
        # Windows keep up to half.
        full_bytes = sum(size for spec, size in zip(paged, sizes, strict=True) if not spec.window)
        kv_bytes = max(kv_bytes, 2 * full_bytes)
    if len(paged) == len(specs):
        return kv_bytes
    return bytes_with_state(options, kv_bytes, sum(block_bytes[len(paged) :]))


def _paged(specs: Sequence[CacheSpec]) -> list[PagedKv]:
    return [spec for spec in specs if isinstance(spec, PagedKv)]


def _least_blocks(specs: Sequence[PagedKv], options: EngineOptions) -> list[int]:
    """What the flags demand of each group."""
    tokens = options.kv_cache_tokens or options.max_model_len or 1
    return [peak_blocks(spec.window, options.max_num_batched_tokens, tokens) for spec in specs]


def _plan_kv(
    specs: Sequence[PagedKv],
    context: int,
    options: EngineOptions,
    memories: Sequence[Memory],
    is_pooling: bool,
) -> CachePlan:
    peaks = [peak_blocks(spec.window, options.max_num_batched_tokens, context) for spec in specs]
    blocks = _Sizer(specs, peaks, context, options, memories, is_pooling).pool_sizes()
    _check_memory(blocks, memories)
    # A request that did not fit the cache alone would wait for ever.
    too_small = [size for size, peak in zip(blocks, peaks, strict=True) if size < peak]
    if not too_small:
        return CachePlan(specs, blocks, context)
    held = min(too_small) * BLOCK_SIZE
    if options.max_model_len:
        raise SetupError(f"--max-model-len is {context}, but --kv-cache-tokens holds only {held}")
    _log.warning(
        "The KV cache holds %d tokens, so the context is limited to that instead of %d", held, context
    )
    return CachePlan(specs, blocks, held)


@dataclass(frozen=True)
class _Sizer:
    """Every group gets the same tokens, since a short sequence fills them all alike.

    Where the memory is too small for that, groups with a window give way to those without.
    """

    specs: Sequence[PagedKv]
    peaks: list[int]
    context: int
    options: EngineOptions
    memories: Sequence[Memory]
    is_pooling: bool

    def pool_sizes(self) -> list[int]:
        if self.options.kv_cache_tokens:
            given = blocks_for(self.options.kv_cache_tokens)
            if self._fits(self._sizes(given, given), share=1):
                return self._sizes(given, given)
            return self._sizes(given, self._window_beside_given(given))

        wanted = blocks_for(self.context)
        even = self._most(lambda count: self._sizes(count, count), self._share)
        if even >= wanted:
            return self._sizes(even, even)
        if self.options.max_model_len:
            return self._sizes(wanted, self._window_beside_given(wanted))
        window = self._window_beside(wanted, at_most=max(1, even))
        full = self._most(lambda count: self._sizes(count, window), self._share)
        return self._sizes(max(1, full), window)

    @property
    def _share(self) -> float:
        return 1 if self.memories[0].is_budget else _DEFAULT_SHARE

    def _window_beside_given(self, full: int) -> int:
        """Beside blocks that a flag demands. Half of a whole budget may be more than they leave."""
        if not self.memories[0].is_budget:
            return self._window_beside(full, at_most=full)
        fitting = self._most(lambda count: self._sizes(full, count), share=1)
        return self._window_beside(full, at_most=min(full, max([fitting, *self._window_peaks()])))

    def _window_beside(self, full: int, at_most: int) -> int:
        """What `full` blocks leave of the budget, but at least half of it, and one sequence's peak."""
        left_over = self._most(lambda count: self._sizes(full, count), self._share)
        half = self._most(lambda count: self._sizes(0, count), self._share / 2)
        return min(at_most, max(left_over, half, *self._window_peaks()))

    def _window_peaks(self) -> list[int]:
        return [peak for spec, peak in zip(self.specs, self.peaks, strict=True) if spec.window]

    def _sizes(self, full: int, window: int) -> list[int]:
        sizes = [window if spec.window else full for spec in self.specs]
        if self.options.kv_cache_tokens:
            return sizes
        return [min(size, self._most_useful(peak)) for size, peak in zip(sizes, self.peaks, strict=True)]

    def _most_useful(self, peak: int) -> int:
        """What the running sequences can hold, with a spare block each, and the finished ones."""
        if self.is_pooling:
            return peak + blocks_for(POOLING_SPARE_TOKENS)
        return self.options.max_num_seqs * (peak + 1) + blocks_for(_MAX_IDLE_TOKENS)

    def _fits(self, blocks: list[int], share: float) -> bool:
        return all(memory.bytes_for(blocks) <= share * memory.free_bytes for memory in self.memories)

    def _most(self, sizes: Callable[[int], list[int]], share: float) -> int:
        """The largest count of blocks whose sizes fit a share of the free memory, or 0."""
        counts = range(1, self._most_useful(max(self.peaks)) + 1)
        return bisect.bisect_left(counts, True, key=lambda count: not self._fits(sizes(count), share))


def _check_memory(blocks: list[int], memories: Sequence[Memory]) -> None:
    for memory in memories:
        needed = memory.bytes_for(blocks)
        if needed > memory.free_bytes:
            raise SetupError(
                f"a KV cache of {blocks[0] * BLOCK_SIZE:,} tokens needs {needed / 1e9:.1f} GB of memory and "
                f"{memory.free_bytes / 1e9:.1f} GB is free; lower --kv-cache-tokens or --max-model-len"
            )
