"""The whole server: a service for each model, and what they share."""

import asyncio
import hmac
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from elinvar.errors import SetupError
from elinvar.frontend.pauser import Pauser
from elinvar.frontend.registry import ModelRegistry
from elinvar.frontend.updater import Updater
from elinvar.request.options import EngineOptions
from elinvar.server.admission import Admission
from elinvar.server.errors import ApiError
from elinvar.server.limits import Limits
from elinvar.server.metrics import Metrics
from elinvar.server.model_names import ModelNames, Wanted, untagged
from elinvar.server.options import ServerOptions
from elinvar.server.preparation.preparer import Preparer
from elinvar.server.service import Service
from elinvar.server.store import ResponseStore


class Server:
    def __init__(
        self,
        models: Mapping[str, tuple[str, EngineOptions]],
        options: ServerOptions,
        limits: Limits,
        warm_up: Callable[[], None],
    ) -> None:
        """`models` is the `ModelRegistry`'s, and `warm_up` the `Preparer`'s."""
        self.options = options
        self.limits = limits
        self.has_several = len(models) > 1
        self.admission = Admission(limits)
        self.store = ResponseStore(limits.max_stored_mb * 10**6)
        self._registry = ModelRegistry(models)
        self._preparer = Preparer(limits, warm_up)
        engines = self._registry.engines
        self.metrics = Metrics(engines, options)
        self.services = {
            name: Service(
                name,
                engine,
                options,
                limits,
                self.admission,
                self._preparer,
                self.store,
                self.metrics,
                Updater(engine, options.allow_updates),
                Pauser(engine),
            )
            for name, engine in engines.items()
        }
        self.update_lock = asyncio.Lock()
        """Keeps two models from taking one name for their adapters."""
        self.first = next(iter(self.services.values()))

    async def start(self) -> None:
        """Starts the engines and the sandbox. Whether or not that succeeds, `close` must follow."""
        await asyncio.gather(self._registry.start(), self._preparer.launch())
        await self._preparer.load({name: service.model for name, service in self.services.items()})
        for service in self.services.values():
            for adapter in service.engine.catalog.names:
                self.check_adapter_name(adapter, service)
            if self.options.allow_updates:
                await service.updater.keep_first_weights()

    def close(self) -> None:
        """Ends every open request with an error."""
        self._registry.close()
        self._preparer.close()
        self.resume()

    def resume(self) -> None:
        for service in self.services.values():
            service.pauser.resume()

    @cached_property
    def names(self) -> ModelNames:
        """Exists once `start` has returned."""
        tasks = {name: service.task for name, service in self.services.items()}
        return ModelNames(tasks, self.options.like_tgi)

    def find(self, name: str | None, task: Wanted = None) -> Service:
        """The service that a client's name stands for. Raises a 404, or for the wrong kind a 400."""
        if adapter := self.find_adapter(name):
            self.names.find(adapter.name, task)
            return adapter
        return self.services[self.names.find(name, task)]

    def find_adapter(self, name: str | None) -> Service | None:
        for service in self.services.values() if name else ():
            for spelling in (str(name), untagged(str(name))):
                if spelling in service.engine.catalog.names:
                    return service.for_adapter(spelling)
        return None

    def check_adapter_name(self, name: str, owner: Service) -> None:
        """Refuses a name that would hide a model, or another model's adapter."""
        others = [service for service in self.services.values() if service is not owner]
        if self.names.matching(name) or any(name in service.engine.catalog.names for service in others):
            raise SetupError(f"the name {name!r} is taken by another model; give the adapter its own")

    @property
    def has_adapters(self) -> bool:
        return any(service.engine.catalog.names for service in self.services.values())

    @property
    def has_choices(self) -> bool:
        """Whether a request's name for its model decides who answers."""
        return self.has_several or self.has_adapters

    @property
    def listed(self) -> list[Service]:
        """Every model, and then every adapter."""
        models = list(self.services.values())
        return [*models, *(each.for_adapter(name) for each in models for name in each.engine.catalog.names)]

    @cached_property
    def capacity(self) -> int:
        """The most sequences that may be running or waiting, of all models."""
        return sum(service.model.capacity for service in self.services.values())

    @property
    def healthy(self) -> bool:
        """Whether any model takes requests. One that is down must not take the others out of service."""
        return any(service.healthy for service in self.services.values())

    @property
    def failed(self) -> bool:
        """Whether no model's worker can be started any more."""
        return all(service.engine.failed for service in self.services.values())

    @property
    def is_open(self) -> bool:
        return any(service.engine.is_open for service in self.services.values())

    @property
    def is_answering(self) -> bool:
        """Whether any request is still being prepared, computed, or passed on to its client."""
        if self.admission.in_progress:
            return True
        return any(service.is_generating for service in self.services.values())

    def authorize(self, headers: Iterable[tuple[str, Any]]) -> None:
        if not self.is_authorized(headers):
            raise ApiError(401, "this server needs its API key, as a bearer token or in x-api-key")

    def is_authorized(self, headers: Iterable[tuple[str, Any]]) -> bool:
        """Takes the key as a bearer token or as x-api-key, from HTTP headers or gRPC metadata."""
        if self.options.api_key is None:
            return True
        expected = self.options.api_key.encode()
        return any(
            hmac.compare_digest(_key_in(name, str(value)).encode("latin-1", "replace"), expected)
            for name, value in headers
        )


def _key_in(header: str, value: str) -> str:
    """The API key that a header carries, or ""."""
    if header == "x-api-key":
        return value
    scheme, _, token = value.partition(" ")
    return token.strip() if header == "authorization" and scheme.lower() == "bearer" else ""
