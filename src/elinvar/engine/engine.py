"""The step: schedule, run, update. `LLM` calls it in its own process, and a worker in a loop."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from elinvar.backend.base import NOT_FINITE, Program, SampleRequest, SampleResult
from elinvar.engine.arrivals import Arrivals, Prepared
from elinvar.engine.jobs.factory import Arrival, JobFactory
from elinvar.engine.jobs.job import Job
from elinvar.engine.scheduling.batch import Batch, ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.request.events import EngineInfo, Event, Stats
from elinvar.request.request import Request

Events: TypeAlias = list[tuple[int, Event]]
"""Each event with the id of its request."""

_Readouts: TypeAlias = dict[ScheduledChunk, list[SampleRequest]]
"""What the jobs want from each chunk's logits."""

_NUMERICAL_FAULT = "the model computed a value that is not finite, or too large for the KV cache"


class Engine:
    def __init__(self, program: Program, scheduler: Scheduler, factory: JobFactory, info: EngineInfo) -> None:
        self.info = info
        self.program = program
        self.vocabulary = factory.vocabulary
        self._scheduler = scheduler
        self._arrivals = Arrivals(factory)
        self._jobs: dict[int, Job] = {}
        self._events: Events = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._arrivals)

    @property
    def stats(self) -> Stats:
        return self._scheduler.stats

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._jobs or request_id in self._arrivals

    def add(
        self,
        request_id: int,
        request: Request,
        submission: int = 0,
        sent: Mapping[int, list[int]] | None = None,
    ) -> None:
        """`sent` resumes a request: only its samples run, each from the tokens that it has sent."""
        sent = sent or {index: [] for index in range(request.params.n)}
        self._start(self._arrivals.add(Arrival(request_id, request, submission, sent)))

    def cancel(self, request_id: int) -> Events:
        if request_id in self._arrivals:
            self._emit(request_id, self._arrivals.cancel(request_id))
        elif request_id in self._jobs:
            self._emit(request_id, self._jobs[request_id].abort("cancelled"))
        return self._take_events()

    def step(self, split: Callable[[Batch], Iterable[Batch]] = lambda batch: [batch]) -> Events:
        """Runs the model once, or once for each part that `split` makes. The engine must be busy."""
        self._start(self._arrivals.ready(wait=not self._jobs))
        if self._jobs:
            for batch in split(self._scheduler.schedule()):
                readouts = self._readouts(batch.chunks)
                faults, results, seconds = self._run(batch, readouts)
                self._update(batch, faults, readouts, results)
                self._scheduler.observe(batch, seconds)
        return self._take_events()

    def _run(self, batch: Batch, readouts: _Readouts) -> tuple[list[int], list[SampleResult], float]:
        started = time.perf_counter()
        for copy in batch.copies:
            self.program.copy_block(*copy)
        faults, results = self.program.step(batch.spans, _flatten(readouts))
        return faults, results, time.perf_counter() - started

    def _update(
        self, batch: Batch, faults: list[int], readouts: _Readouts, results: list[SampleResult]
    ) -> None:
        # A fault in a drafted token counts only if that token is accepted, and then its logits show it.
        for chunk in batch.owners(faults):
            self._fail(chunk)
        for chunk in self._running(batch.chunks):
            self._scheduler.commit(chunk)
        self._deliver(readouts, results)
        while readouts := {chunk: wanted for chunk, wanted in self._readouts(readouts).items() if wanted}:
            self._deliver(readouts, self.program.sample(_flatten(readouts)))

    def _readouts(self, chunks: Iterable[ScheduledChunk]) -> _Readouts:
        return {chunk: self._jobs[chunk.sequence.request_id].wants(chunk) for chunk in self._running(chunks)}

    def _deliver(self, readouts: _Readouts, results: list[SampleResult]) -> None:
        end = 0
        for chunk, wanted in readouts.items():
            own = results[end : end + len(wanted)]
            end += len(wanted)
            if any(token == NOT_FINITE for token, _, _ in own):
                self._fail(chunk)
            elif chunk.sequence in self._scheduler.running:
                request_id = chunk.sequence.request_id
                self._emit(request_id, self._jobs[request_id].accept(chunk, own))

    def _running(self, chunks: Iterable[ScheduledChunk]) -> list[ScheduledChunk]:
        """Those whose sequences have not ended during the step."""
        return [chunk for chunk in chunks if chunk.sequence in self._scheduler.running]

    def _fail(self, chunk: ScheduledChunk) -> None:
        sequence = chunk.sequence
        if sequence in self._scheduler.running:
            self._emit(sequence.request_id, self._jobs[sequence.request_id].fail(sequence, _NUMERICAL_FAULT))

    def _start(self, arrived: list[Prepared]) -> None:
        for request_id, job, endings in arrived:
            self._emit(request_id, endings)
            if job:
                self._jobs[request_id] = job
                for sequence in job.sequences:
                    self._scheduler.add(sequence)

    def _emit(self, request_id: int, events: list[Event]) -> None:
        """Queues a request's events, and forgets its job once that is done."""
        for event in events:
            self._events.append((request_id, event))
        if request_id in self._jobs and self._jobs[request_id].is_done:
            del self._jobs[request_id]

    def _take_events(self) -> Events:
        events = self._events
        self._events = []
        return events


def _flatten(readouts: _Readouts) -> list[SampleRequest]:
    return [request for wanted in readouts.values() for request in wanted]
