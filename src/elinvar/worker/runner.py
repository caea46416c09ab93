"""A model whose weights are loaded, and whose KV cache has yet to be sized."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from elinvar.backend.base import Backend, CacheShape, Collective, LocalProgram, Program, Quantization
from elinvar.backend.devices import open_backend
from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress, load_model
from elinvar.model.parallel import WHOLE, Shard
from elinvar.request.options import EngineOptions


@dataclass(frozen=True)
class Facts:
    arithmetic: str
    quantization: Quantization
    tensor_digests: dict[str, str]
    description: str
    free_bytes: int
    block_bytes: int
    """Of a model in several processes, these two describe the one with room for the fewest blocks."""


class Runner(Protocol):
    def facts(self) -> Facts: ...

    def compile(self, blocks: int) -> Program: ...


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
        self._collective = collective
        self._neighbours = neighbours
        self._model = load_model(
            folder, self.backend, options.quantization, on_progress, shard, options.max_model_len
        )
        config = self._model.decoder.config
        kv_heads = len(shard.split_heads(config.kv_heads, config.kv_heads).own)
        self._shape = CacheShape(
            options.kv_cache_dtype, len(self._model.decoder.layers), kv_heads, config.head_dim
        )

    def facts(self) -> Facts:
        backend, weights = self.backend, self._model.weights
        memory = backend.free_bytes() // self._neighbours, backend.block_bytes(self._shape)
        return Facts(backend.arithmetic, weights.quantization, weights.digests, backend.description, *memory)

    def compile(self, blocks: int) -> LocalProgram:
        try:
            return self.backend.compile(
                partial(self._model.decoder.forward, collective=self._collective), [self._shape], [blocks]
            )
        except ValueError as error:
            raise SetupError(f"the model in {self._folder.path} cannot be run: {error}") from error
