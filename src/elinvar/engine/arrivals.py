"""A request on its way into the engine. One with a grammar is made ready beside the steps."""

from collections.abc import Mapping
from concurrent import futures
from typing import NamedTuple

from elinvar.engine.jobs.sample_state import SampleState, Vocabulary
from elinvar.request.request import Request
from elinvar.sampling.matcher import GrammarError

# With nothing else to run, a step waits this long, and its caller can then take new requests.
_PATIENCE = 0.01


class Arrival(NamedTuple):
    id: int
    request: Request
    client: int
    sent: Mapping[int, list[int]]
    """The samples to run, each with the tokens that it has sent already."""

    def answers(self, language: Vocabulary) -> list[SampleState]:
        answers = [SampleState(self.request, index, language) for index in self.sent]
        for answer, tokens in zip(answers, self.sent.values(), strict=True):
            for token in tokens:
                answer.accept(token, None)
        return answers


class Compiling:
    def __init__(self, language: Vocabulary) -> None:
        self._language = language
        # Two, so that one slow grammar does not hold up the others.
        self._threads = futures.ThreadPoolExecutor(2, "grammar")
        self._pending: dict[int, tuple[Arrival, futures.Future[list[SampleState] | str]]] = {}

    def add(self, arrival: Arrival) -> None:
        self._pending[arrival.id] = arrival, self._threads.submit(self._prepare, arrival)

    def cancel(self, request_id: int) -> Arrival | None:
        if request_id not in self._pending:
            return None
        arrival, future = self._pending.pop(request_id)
        future.cancel()
        return arrival

    def finished(self, wait: bool) -> list[tuple[Arrival, list[SampleState] | str]]:
        """Each with its answers, or with what went wrong."""
        if wait:
            futures.wait([future for _, future in self._pending.values()], _PATIENCE, futures.FIRST_COMPLETED)
        done = [self._pending.pop(key) for key, (_, future) in list(self._pending.items()) if future.done()]
        return [(arrival, future.result()) for arrival, future in done]

    def _prepare(self, arrival: Arrival) -> list[SampleState] | str:
        try:
            return arrival.answers(self._language)
        except GrammarError as error:
            return str(error)
