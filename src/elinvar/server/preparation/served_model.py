"""All that reading a request needs to know. The server and its sandbox each have a copy."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from elinvar.errors import RequestError
from elinvar.frontend.inputs import InputProcessor
from elinvar.request.events import EngineInfo
from elinvar.server.limits import Limits
from elinvar.server.model_names import ModelNames
from elinvar.server.options import ServerOptions
from elinvar.server.preparation.cost import CostMeter
from elinvar.server.preparation.left_out import LeftOut, Omissions
from elinvar.server.serializing import chunks, json_pieces
from elinvar.server.store import StoredItemsWanted, StoreKey
from elinvar.text.tokenizer import Tokenizer

_T = TypeVar("_T")


@dataclass(frozen=True)
class ServedModel:
    name: str
    options: ServerOptions
    limits: Limits
    capacity: int
    """The most sequences that may be running or waiting."""
    input_processor: InputProcessor
    meter: CostMeter | None = None
    left_out: LeftOut = field(default_factory=LeftOut)
    """What the reader leaves out of one request. The service logs it."""
    stored: Mapping[StoreKey, bytes] | None = None
    """What the service has fetched from its store for one request."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.input_processor.tokenizer

    @property
    def info(self) -> EngineInfo:
        return self.input_processor.info

    @property
    def names(self) -> ModelNames:
        """The names of this model alone."""
        return ModelNames({self.name: self.info.task}, self.options.like_tgi)

    @property
    def max_input_tokens(self) -> int:
        # A text generator needs room for a token.
        fitting = self.info.max_model_len - (0 if self.info.pooling else 1)
        return min(fitting, self.limits.max_input_tokens or fitting)

    def for_request(self, name: str, body_bytes: int) -> Self:
        """A copy that holds one client's request to the limits."""
        meter = CostMeter(self.limits, self.info.max_model_len, body_bytes)
        input_processor = self.input_processor.for_call(meter)
        return replace(self, name=name, input_processor=input_processor, meter=meter, left_out=LeftOut())

    def expect_stream(self, is_streamed: bool | None) -> None:
        """A reply that is streamed holds less, so it costs less."""
        assert self.meter
        self.meter.is_streamed = bool(is_streamed)

    def spend(self, size: int) -> None:
        """Adds bytes to the request's cost, for a reply that has to be whole in memory."""
        assert self.meter
        self.meter.spend(size)

    def stored_items(self, keys: Collection[StoreKey]) -> Mapping[StoreKey, bytes]:
        """The JSON of those lists that the store has. A reader may ask once, and should do so early."""
        if keys and self.stored is None:
            raise StoredItemsWanted(keys)
        return self.stored or {}

    def write_reply(self, content: object) -> bytearray:
        """The JSON of a reply that needs no engine. It costs twice, since the server gets a copy."""
        written = bytearray()
        for chunk in chunks(json_pieces(content)):
            self.spend(2 * len(chunk))
            written += chunk
        return written

    def check_name(self, name: str | None) -> None:
        """Refuses another model's name. A client may leave out it or its owner, or send a default."""
        self.names.find(name)

    def check_adapter(self, field: str, name: object) -> None:
        """A request that names a loaded adapter has been given to that adapter's service."""
        if name and name != self.name:
            raise RequestError(field, "names no adapter that is loaded")

    def check_batch(self, field: str, prompts: int, sequences: int) -> None:
        """Refuses what could never be queued. `sequences` are the samples or beams of all prompts."""
        self.limits.check("max_prompts", field, prompts)
        if sequences > self.capacity:
            raise RequestError(
                field,
                f"asks for {sequences} samples or beams, but the queue holds {self.capacity} "
                "(--max-queued-requests)",
            )


def call_reader(
    served: ServedModel,
    data: bytes | bytearray,
    call: tuple[Callable[..., _T], Any, Any],
    stored_sizes: Mapping[StoreKey, int] | None,
) -> tuple[_T, Omissions, bool]:
    """A reader's result, what it left out, and whether it made requests for the engine.

    Stored items of those sizes follow the body in `data`.
    """
    if stored_sizes is not None:
        stored = {}
        end = len(data)
        for key, size in reversed(list(stored_sizes.items())):
            stored[key] = bytes(memoryview(data)[end - size : end])
            end -= size
        data = data[:end]
        served = replace(served, stored=stored)
    reader, arguments, named = call
    result = reader(served, data, *arguments, **named)
    return result, dict(served.left_out.counts), bool(served.meter and served.meter.has_requests)
