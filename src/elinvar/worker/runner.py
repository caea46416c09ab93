"""A model whose weights are loaded, and whose KV cache has yet to be sized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from elinvar.backend.base import Backend, Collective, LocalProgram, Program, Quantization
from elinvar.backend.devices import open_backend
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.cache.sizing import Memory
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress, load_model
from elinvar.model.parallel import WHOLE, Shard
from elinvar.request.options import EngineOptions


@dataclass(frozen=True)
class RunnerInfo:
    """What is known only once the weights are loaded."""

    arithmetic: str
    quantization: Quantization
    tensor_digests: dict[str, str]
    hardware: str
    """For people."""
    memories: list[Memory]
    """One for each process that holds a shard."""


class Runner(Protocol):
    def info(self) -> RunnerInfo: ...

    def compile(self, blocks: Sequence[int]) -> Program:
        """Gives each cache group a pool of so many blocks."""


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
    ) -> None:
        """`neighbours` is how many processes share this machine's memory."""
        self.backend: Backend = open_backend(options.device, options.threads)
        self._folder = folder
        self._neighbours = neighbours
        self._model = load_model(
            folder, self.backend, options.quantization, on_progress, shard, collective, options.max_model_len
        )
        self.cache_shapes = self._model.decoder.cache_shapes(options.kv_cache_dtype, shard)

    def info(self) -> RunnerInfo:
        backend = self.backend
        weights = self._model.weights
        memory = Memory(
            free_bytes=backend.free_bytes() // self._neighbours,
            block_bytes=tuple(backend.block_bytes(shape) for shape in self.cache_shapes),
        )
        return RunnerInfo(
            backend.arithmetic, weights.quantization, weights.digests, backend.description, [memory]
        )

    def compile(self, blocks: Sequence[int]) -> LocalProgram:
        try:
            return self.backend.compile(self._model.forward, self.cache_shapes, blocks)
        except ValueError as error:
            raise SetupError(f"the model in {self._folder.path} cannot be run: {error}") from error
