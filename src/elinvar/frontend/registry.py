"""The models of one server, each with a worker of its own."""

import asyncio
from collections.abc import Mapping

from elinvar.frontend.client import EngineClient
from elinvar.request.options import EngineOptions


class ModelRegistry:
    """Starts and closes the engines. It belongs to the event loop that starts it."""

    def __init__(self, models: Mapping[str, tuple[str, EngineOptions]]) -> None:
        """`models` gives each name its hub id, folder or file, and its options."""
        self.engines = {name: EngineClient(model, options) for name, (model, options) in models.items()}

    async def start(self) -> None:
        """Loads every model once. If one cannot be loaded, all are closed."""
        try:
            await asyncio.gather(*(engine.start() for engine in self.engines.values()))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()

    async def wait_closed(self) -> None:
        """Waits until the workers that `close` killed are gone."""
        for engine in self.engines.values():
            await engine.wait_closed()
