"""A model whose weights are loaded, and whose KV cache has yet to be sized."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from elinvar.backend.base import (
    Accelerator,
    Backend,
    Capacity,
    Collective,
    LocalProgram,
    Program,
    Quantization,
)
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.cpu.memory import Arena
from elinvar.backend.cpu.program import CpuProgram
from elinvar.backend.cpu.sharing import SharingBackend
from elinvar.backend.cpu.turns import Seat
from elinvar.backend.devices import needs_gpu, open_backend
from elinvar.backend.ops import record
from elinvar.backend.ops.exchanges import Port
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.engine.cache.sizing import Memory, bytes_for_context
from elinvar.engine.scheduling.proposer import MAX_DRAFT
from elinvar.engine.scheduling.scheduler import largest_step
from elinvar.errors import SetupError
from elinvar.model.adapter import Adapter
from elinvar.model.layers.context import Description
from elinvar.model.loading.host import Host
from elinvar.model.loading.loader import LoadedModel, OnProgress, load_model
from elinvar.model.parallel import WHOLE, Shard
from elinvar.model.pooler import Model, Pooler
from elinvar.request.options import EngineOptions
from elinvar.system import available_memory
from elinvar.worker.messages import WeightsSource


@dataclass(frozen=True)
class RunnerInfo:
    """What is known only once the weights are loaded."""

    arithmetic: str
    quantization: Quantization
    description: Description
    """Of the architecture, as this runner's own copy of config.json gives it."""
    tensor_digests: dict[str, str]
    served_digests: dict[str, str]
    served_bytes: dict[str, int]
    hardware: str
    """For people."""
    memories: list[Memory]
    """One for each process that holds a shard."""

    @staticmethod
    def of_shards(shards: Sequence["RunnerInfo"]) -> "RunnerInfo":
        """Describes the whole model, and raises unless the shards are parts of the same one."""
        whole = replace(
            shards[0],
            tensor_digests={name: each for shard in shards for name, each in shard.tensor_digests.items()},
            served_digests={name: each for shard in shards for name, each in shard.served_digests.items()},
            served_bytes={name: each for shard in shards for name, each in shard.served_bytes.items()},
            hardware=f"{len(shards)} shards with {shards[0].hardware} each",
            memories=[memory for shard in shards for memory in shard.memories],
        )
        if not all(shard._is_part_of(whole) for shard in shards):
            raise SetupError(
                "the shards have different weights, configs or releases; give every machine the same files"
            )
        return whole

    def _is_part_of(self, whole: "RunnerInfo") -> bool:
        return (
            self.arithmetic == whole.arithmetic
            and self.quantization == whole.quantization
            and self.description == whole.description
            and self.tensor_digests.items() <= whole.tensor_digests.items()
            and self.served_digests.items() <= whole.served_digests.items()
        )


class Runner(Protocol):
    def info(self) -> RunnerInfo: ...

    def compile(self, blocks: Sequence[int]) -> Program:
        """Gives each cache group a pool of so many blocks."""

    # Another thread may call these during a step, once the model is compiled for the CPU.

    def add_weights(self, key: str, source: WeightsSource) -> RunnerInfo:
        """Loads other weights of the same model, which share its caches and adapters."""

    def drop_weights(self, key: str) -> None: ...

    def add_adapter(self, adapter: Adapter) -> None: ...

    def drop_adapter(self, digest: str) -> None: ...


class LocalRunner:
    """The model, or one shard of it, in this process."""

    def __init__(
        self,
        folder: ModelFolder,
        options: EngineOptions,
        on_progress: OnProgress,
        shard: Shard = WHOLE,
        collective: Collective | None = None,
        neighbours: int = 1,
        seat: Seat | None = None,
    ) -> None:
        """`neighbours` is how many processes share this machine's memory."""
        self.backend = _open_backend(options, seat)
        self.gpu = (
            self.backend if needs_gpu(options.device) and isinstance(self.backend, Accelerator) else None
        )
        """The back end, if it is a real GPU. The interpreter is too slow to warm up, and has no need."""
        self._options = options
        self._folder = folder
        self._neighbours = neighbours
        self._shard = shard
        self._collective = collective
        self.hidden = Port() if options.speculate == "mtp" else None
        """Has the hidden rows of the last step, for a head that drafts from them."""
        self.model = self._load(folder, self.backend, on_progress)
        """It goes with its weights."""
        self._parts = self.model.weights.parts
        self.cache_shapes = self.model.decoder.cache_shapes(
            options.kv_cache_dtype, shard, max_drafts(options), options.attention
        )

    def info(self) -> RunnerInfo:
        block_bytes = tuple(self.backend.block_bytes(shape) for shape in self.cache_shapes)
        memory = Memory(
            block_bytes=block_bytes,
            free_bytes=self._room_for_caches(block_bytes) // self._neighbours,
            is_budget=self._options.memory_gb is not None or self.gpu is not None,
        )
        return self._describe(self.model, [memory])

    def compile(self, blocks: Sequence[int]) -> LocalProgram:
        with self._refusing():
            if not self.gpu:
                self._program = self.backend.compile(self.model.forward, self.cache_shapes, blocks)
                return self._program
            program = self.gpu.compile(self.model.forward, self.cache_shapes, blocks)
            program.warm_up(capacity_for(self.model.decoder, self._options))
            return program

    def add_weights(self, key: str, source: WeightsSource) -> RunnerInfo:
        assert isinstance(self.backend, SharingBackend)
        folder = locate(source.model, source.revision)
        # A run that has diverged must not replace weights that work.
        model = self._load(folder, self.backend.for_other_weights(), lambda done: None, finite=True)
        with self._refusing():
            self._on_cpu.add_weights(key, record(model.forward, self.cache_shapes))
        return self._describe(model, [])

    def drop_weights(self, key: str) -> None:
        self._on_cpu.drop_weights(key)
        if not key:
            del self.model

    def add_adapter(self, adapter: Adapter) -> None:
        self._on_cpu.add_adapter(adapter.digest, adapter.at_sites(self._parts))

    def drop_adapter(self, digest: str) -> None:
        self._on_cpu.drop_adapter(digest)

    @property
    def _on_cpu(self) -> CpuProgram:
        assert isinstance(self._program, CpuProgram)
        return self._program

    def _load(
        self, folder: ModelFolder, backend: Backend, on_progress: OnProgress, finite: bool = False
    ) -> LoadedModel:
        options = self._options
        return load_model(
            folder,
            backend,
            options.quantization,
            on_progress,
            self._shard,
            self._collective,
            options.max_model_len,
            host_for(backend, options.threads, self._shard),
            widen=options.widen_weights or not isinstance(backend, CpuBackend),
            hidden=self.hidden,
            task=options.task,
            finite=finite,
        )

    def _describe(self, model: LoadedModel, memories: list[Memory]) -> RunnerInfo:
        weights = model.weights
        return RunnerInfo(
            arithmetic=self.backend.arithmetic,
            quantization=weights.quantization,
            description=model.decoder.describe(),
            tensor_digests=weights.digests,
            served_digests=weights.served,
            served_bytes=weights.served_bytes,
            hardware=self.backend.description,
            memories=memories,
        )

    def _room_for_caches(self, block_bytes: Sequence[int]) -> int:
        if not self.gpu:
            return cache_bytes(self.backend)
        model = self.model.decoder
        options = self._options
        demanded = math.inf if options.kv_cache_tokens else 0
        if options.max_model_len and not options.kv_cache_tokens:
            demanded = bytes_for_context(model.caches, block_bytes, options.max_model_len, options)
        with self._refusing():
            capacity = capacity_for(model, options)
            return self.gpu.room_for_caches(self.model.forward, self.cache_shapes, capacity, demanded)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise SetupError(f"the model in {self._folder.path} cannot be run: {error}") from error


def capacity_for(model: Model, options: EngineOptions) -> Capacity:
    if not isinstance(model, Pooler):
        return largest_step(options, options.max_model_len or model.max_positions)
    context = model.settings.max_length
    if model.is_causal:
        return largest_step(options, context)._replace(samples=False)
    # An encoder's step takes whole texts until it has its tokens.
    texts = options.max_num_batched_tokens
    return Capacity(texts - 1 + context, texts, texts, context, samples=False)


def max_drafts(options: EngineOptions) -> int:
    return MAX_DRAFT if options.speculate or options.draft_model else 0


def host_for(backend: Backend, threads: int | None, shard: Shard = WHOLE) -> Host:
    can_pack = isinstance(backend, CpuBackend) and shard.ranks == 1
    allocate = backend.allocate if isinstance(backend, SharingBackend) else Arena().take
    return Host(backend if can_pack else CpuBackend(threads), allocate)


def cpu_backend_of(runner: Runner) -> SharingBackend | None:
    """None for a model on a GPU, or in other processes."""
    if isinstance(runner, LocalRunner) and isinstance(runner.backend, SharingBackend):
        return runner.backend
    return None


def cache_bytes(backend: Backend) -> int:
    """The memory in which caches are planned, once the weights are loaded."""
    return backend.cache_bytes() if isinstance(backend, SharingBackend) else backend.free_bytes()


def _open_backend(options: EngineOptions, seat: Seat | None) -> Backend:
    if options.device == "cuda":
        return open_backend(options.device, options.threads)
    limit = options.memory_limit
    # One of several models has a part of a budget that was fitted to the machine already.
    if limit is not None and not seat:
        limit = min(limit, available_memory())
    return SharingBackend(options.threads, limit, seat)
