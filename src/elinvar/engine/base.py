"""What a worker and `LLM` need of an engine."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from elinvar.backend.base import BASE, Variant
from elinvar.engine.scheduling.batch import Batch
from elinvar.request.events import EngineInfo, Event, Stats
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer

Events: TypeAlias = list[tuple[int, Event]]
"""Each event with the id of its request."""

SplitBatch: TypeAlias = Callable[[Batch], Iterable[Batch]]


class BaseEngine(Protocol):
    info: EngineInfo
    tokenizer: Tokenizer
    clock: Callable[[], float]
    """Times the steps. A worker that shares the cores sets one that stands still while it waits for them."""

    @property
    def busy(self) -> bool: ...

    @property
    def stats(self) -> Stats: ...

    def __contains__(self, request_id: int) -> bool: ...

    def prepare(self) -> None:
        """Does now what a server's first request would otherwise wait for."""

    def add(
        self,
        request_id: int,
        request: Request,
        submission: int = 0,
        sent: Mapping[int, Collection[int]] | None = None,
        variant: Variant = BASE,
    ) -> None:
        """`sent` resumes a request: only its samples run, each from the tokens that it has sent."""

    def surround_tasks(self, around: Callable[[int], AbstractContextManager[object]]) -> None:
        """Has the work that is done for one request alone run inside `around(request_id)`."""

    def discard_prefixes(self, adapter: str = "") -> None:
        """Empties the prefix cache in memory of one adapter's blocks, or of all."""

    def cancel(self, request_id: int) -> Events: ...

    def step(self, split: SplitBatch = ...) -> Events:
        """Runs the model once, or once for each part that `split` makes. The engine must be busy."""
