"""What the frontend and its worker say to each other."""

import struct
from array import array
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import msgspec

from elinvar.backend.base import BASE, Variant
from elinvar.backend.cpu.turns import Seat
from elinvar.model.adapter import Adapter
from elinvar.request.events import EngineInfo, Event, Stats
from elinvar.request.options import EngineOptions
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams

_T = TypeVar("_T")


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    model: str
    options: EngineOptions
    seat: Seat | None = None
    """Given where it is one of several models, which share the cores and the memory."""
    is_update: bool = False
    """Whether these weights replaced those that the options were checked for."""


class Submit(_Message, Generic[_T]):
    request_id: int
    request: _T
    """The frontend sends a `Request`. The worker receives its bytes, and calls `decode_request` later."""
    submission: int
    """Shared by requests that were submitted together, which share the engine as one."""
    packed_sent: dict[int, bytes]
    """`sent`, as the bytes of arrays of type "I"."""
    streamed: bool
    """If not, its events may be held and sent together, so that the frontend wakes less often."""
    isolated_tokens: int = 0
    """It is suspected of a crash, and runs in turns of its own until it has generated so many tokens."""
    variant: Variant = BASE

    @property
    def sent(self) -> dict[int, "array[int]"]:
        """The samples to run, each with the tokens that it has sent already."""
        return {index: array("i", packed) for index, packed in self.packed_sent.items()}


class Cancel(_Message):
    request_id: int


class WeightsSource(NamedTuple):
    """The arguments with which a worker finds a model."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None


class AddWeights(_Message):
    key: str
    source: WeightsSource


class DropWeights(_Message):
    key: str
    was_used: bool
    """If so, the prefix cache goes with them."""


class AddAdapter(_Message):
    """An adapter comes in pieces, so that requests can pass it."""

    piece: Adapter
    is_last: bool


class DropAdapter(_Message):
    digest: str


class SetPaused(_Message):
    is_paused: bool


class ResetPrefixCache(_Message):
    pass


class Ping(_Message):
    pass


Action: TypeAlias = AddWeights | DropWeights | AddAdapter | DropAdapter | SetPaused | ResetPrefixCache | Ping


class Control(_Message):
    action: Action
    call_id: int | None = None
    """With one, `Done` answers it."""


class Done(_Message):
    call_id: int
    info: EngineInfo | None = None
    """With the weights that were added."""
    refusal: str | None = None


class Loading(_Message):
    fraction: float


class Warned(_Message):
    text: str


class Ready(_Message):
    info: EngineInfo
    memory_bytes: int = 0
    """Of its weights and full caches; 0 on a GPU and for a model that is split."""


class Refused(_Message):
    """The engine could not start."""

    cause: str


class Alive(_Message):
    """The worker is busy, and has nothing to report yet."""


class Turn(NamedTuple):
    """Work for one request alone, on its tokens from position `first` to position `last`."""

    request_id: int
    first: int
    last: int


class Working(_Message):
    """What the worker does next: a suspect's turn, or with None, work that is shared."""

    turn: Turn | None


class Stepped(_Message):
    """The events of one step or more, each with its request's id."""

    events: list[tuple[int, Event]]
    stats: Stats


class _CheckedParams(SamplingParams):
    def __post_init__(self) -> None:
        """The frontend has checked every value, and large ones take long to check again."""


class _CheckedRequest(Request, frozen=True, kw_only=True):
    params: _CheckedParams


Command: TypeAlias = Load | Submit[Request] | Cancel | Control
ReceivedSubmit: TypeAlias = Submit[msgspec.Raw]
Received: TypeAlias = Load | ReceivedSubmit | Cancel | Control
"""A `Command` as the worker reads it."""
Report: TypeAlias = Loading | Warned | Ready | Refused | Alive | Working | Stepped | Done

_LENGTH = struct.Struct("<I")
_encoder = msgspec.msgpack.Encoder()
_request_decoder = msgspec.msgpack.Decoder(_CheckedRequest)


def frame(message: Command | Report) -> bytes:
    """A message as MessagePack, after its length."""
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


def decode_request(submit: ReceivedSubmit) -> Request:
    return _request_decoder.decode(submit.request)


class Unframer(Generic[_T]):
    """Cuts a stream of bytes back into messages."""

    def __init__(self, kind: object) -> None:
        self._decoder: msgspec.msgpack.Decoder[_T] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    @property
    def is_within_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[_T]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
