"""Adds adapters and other weights to a running engine, and drops them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import SetupError
from elinvar.model.adapter import Adapter
from elinvar.model.pooler import Model
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.worker.description import with_weights
from elinvar.worker.messages import WeightsSource
from elinvar.worker.runner import Runner


@dataclass(frozen=True)
class Variants:
    """Any one thread may call it while the engine steps.

    What is added reaches only the requests that name it, and none may name what is dropped. An addition
    that raises `SetupError` must be dropped too, since some shards may have it.
    """

    runner: Runner
    folder: ModelFolder
    model: Model
    options: EngineOptions
    info: EngineInfo

    def add_weights(self, key: str, source: WeightsSource) -> EngineInfo:
        with refusing_updates():
            loaded = self.runner.add_weights(key, source)
        if loaded.description != self.model.describe():
            raise SetupError(f"{source.model} is another model than the one that is served")
        info = with_weights(self.info, self.folder, self.options, self.model, loaded)
        if info.is_quantized != self.info.is_quantized:
            raise SetupError(
                f"the weights in {source.model} are {info.weights}, and those that are served "
                f"{self.info.weights}; restart with them instead"
            )
        return info

    def drop_weights(self, key: str) -> None:
        self.runner.drop_weights(key)

    def add_adapter(self, adapter: Adapter) -> None:
        with refusing_updates():
            self.runner.add_adapter(adapter)

    def drop_adapter(self, digest: str) -> None:
        self.runner.drop_adapter(digest)


@contextmanager
def refusing_updates() -> Iterator[None]:
    """A failed allocation refuses the update, and leaves the process as it was."""
    try:
        yield
    except MemoryError:
        raise SetupError("there is too little memory for the update") from None
    except OSError as error:
        raise SetupError(f"the update could not be loaded: {error}") from error
