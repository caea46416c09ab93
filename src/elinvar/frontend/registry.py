"""The models of one server. Each has a worker of its own, and they share the cores and the memory."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from elinvar.backend.cpu.turns import Seat, open_seats
from elinvar.errors import SetupError
from elinvar.frontend.budget import Budget
from elinvar.frontend.client import EngineClient, Share
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.residency import Residency
from elinvar.model.loading.loader import OnProgress
from elinvar.request.options import EngineOptions
from elinvar.system import usable_cores
from elinvar.worker.footprint import Footprint, footprint_of


class ModelRegistry:
    """Starts and closes the engines. It belongs to the event loop that starts it."""

    def __init__(self, models: Mapping[str, tuple[str, EngineOptions]]) -> None:
        """`models` gives each name its hub id, folder or file, and its options."""
        self.engines = {name: EngineClient(model, options) for name, (model, options) in models.items()}
        self._descriptors = ExitStack()

    async def start(self) -> None:
        """Loads every model once. If one cannot be loaded, all are closed."""
        try:
            if len(self.engines) == 1:
                (engine,) = self.engines.values()
                await engine.start()
            else:
                await self._start_several()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
        self._descriptors.close()

    async def wait_closed(self) -> None:
        """Waits until the workers that `close` killed are gone."""
        for engine in self.engines.values():
            await engine.wait_closed()

    async def _start_several(self) -> None:
        engines = list(self.engines.values())
        for engine in engines:
            if flag := engine.options.flag_beyond_one_cpu:
                raise SetupError(f"{flag} works with only one model; start a server for each")
        budget = Budget.within(engines[0].options.memory_limit)
        footprints = [await _find(name, engine, budget) for name, engine in self.engines.items()]
        parts = budget.divide(footprints)
        seats = _seats([engine.options for engine in engines])
        for descriptor in {descriptor for seat in seats for descriptor in seat.descriptors}:
            self._descriptors.callback(os.close, descriptor)
        residency = Residency(budget.bytes, engines)
        shares = [Share(*each, residency.on_change) for each in zip(self.engines, parts, seats, strict=True)]
        for engine in engines:
            engine.launching.set()
        await _load_each(engines, shares, budget)


def _seats(options: list[EngineOptions]) -> list[Seat]:
    """Where --threads leaves cores enough for all at once, each has a table to itself, and never waits."""
    cores = usable_cores()
    if sum(each.threads or cores for each in options) > cores:
        return open_seats(len(options))
    return [seat for _ in options for seat in open_seats(1)]


async def _find(name: str, engine: EngineClient, budget: Budget) -> Footprint:
    """Finds a model, and refuses one that does not fit even alone."""
    with _naming(name):
        await engine.find()
        footprint = await asyncio.to_thread(footprint_of, engine.folder, engine.placement.load.options)
        footprint.check(budget.bytes)
    return footprint


async def _load_each(engines: list[EngineClient], shares: list[Share], budget: Budget) -> None:
    """Those that do not fit beside the first ones go first, one at a time, and leave again."""
    models = range(len(engines))
    staying = budget.fill([share.memory_bytes for share in shares], models)
    fractions = [0.0] * len(engines)

    def on_progress(show: OnProgress, model: int, fraction: float) -> None:
        fractions[model] = fraction
        show(sum(fractions) / len(fractions))

    async def load(show: OnProgress, model: int) -> None:
        engine = engines[model]
        with _naming(shares[model].name):
            await engine.launch(nullcontext(partial(on_progress, show, model)), shares[model])
            Footprint(engine.memory_bytes, least_cache=0, useful_cache=0, largest_cache=0).check(budget.bytes)
        # Of those that no request has used, the last one named leaves first.
        engine.last_used = -model

    with progress_bar("Loading") as show:
        for model in sorted(set(models) - set(staying)):
            await load(show, model)
            engines[model].evict(is_counted=False)
            await engines[model].wait_closed()
        loads = [asyncio.create_task(load(show, model)) for model in staying]
        try:
            await asyncio.gather(*loads)
        finally:
            for task in loads:
                task.cancel()
    # A model's true size is known only now, and may be above its estimate.
    for model in set(staying) - set(budget.fill([engine.memory_bytes for engine in engines], staying)):
        engines[model].evict(is_counted=False)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{name}: {error}") from error
