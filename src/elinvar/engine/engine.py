"""The step: schedule, run, update. `LLM` calls it in its own process, and a worker in a loop."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from operator import itemgetter

from elinvar.backend.base import BASE, NOT_FINITE, Program, SampleRequest, SampleResult, Variant
from elinvar.engine.base import Events, SplitBatch
from elinvar.engine.jobs.factory import Arrival, JobFactory
from elinvar.engine.jobs.job import Job
from elinvar.engine.passes import Passes, PlainPasses, flatten
from elinvar.engine.scheduling.batch import Batch, Readouts, ScheduledChunk
from elinvar.engine.scheduling.scheduler import Scheduler
from elinvar.engine.tasks import TaskGroup, Tasks
from elinvar.engine.tokens import owner_of
from elinvar.request.events import NUMERICAL_FAULT, EngineInfo, Stats
from elinvar.request.request import Request

# With nothing to run, a step waits this long for a grammar, and its caller can then take new requests.
_IDLE_SECONDS = 0.005
# A step waits for its masks for this share of the model's time, within these bounds.
_PATIENCE = 0.25
_LEAST_PATIENCE_SECONDS = 0.003
_MOST_PATIENCE_SECONDS = 0.02
# Logits are sampled in slices of about this many bytes of inputs and results.
_SLICE_BYTES = 2**23
_BYTES_PER_TOP_LOGPROB = 100

_token_of = itemgetter(0)


class Engine:
    """The `BaseEngine` of a decoder."""

    def __init__(
        self,
        program: Program,
        scheduler: Scheduler,
        factory: JobFactory,
        info: EngineInfo,
        passes: Passes | None = None,
    ) -> None:
        self.info = info
        self.program = program
        self.vocabulary = factory.vocabulary
        self.tokenizer = factory.vocabulary.tokenizer
        self.clock: Callable[[], float] = time.perf_counter
        self._scheduler = scheduler
        self._passes = passes or PlainPasses(program)
        self._factory = factory
        self._grammars = factory.vocabulary.grammars
        self._tasks = Tasks()
        self._jobs: dict[int, Job] = {}
        self._task_groups: dict[int, TaskGroup] = {}
        self._has_other_weights = False

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def stats(self) -> Stats:
        return self._scheduler.stats

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._jobs

    def prepare(self) -> None:
        self._grammars.prepare()

    def add(
        self,
        request_id: int,
        request: Request,
        submission: int = 0,
        sent: Mapping[int, Collection[int]] | None = None,
        variant: Variant = BASE,
    ) -> None:
        sent = sent or dict.fromkeys(range(request.params.n), ())
        tasks = self._task_groups[request_id] = TaskGroup(self._tasks, request_id, submission)
        self._has_other_weights |= bool(variant.weights)
        arrival = Arrival(request_id, request, submission, sent, variant)
        self._jobs[request_id] = self._factory.build(arrival, tasks)

    def surround_tasks(self, around: Callable[[int], AbstractContextManager[object]]) -> None:
        self._tasks.around = around

    def discard_prefixes(self, adapter: str = "") -> None:
        self._scheduler.cache.discard_prefixes(owner_of(adapter))

    def cancel(self, request_id: int) -> Events:
        if request_id in self._jobs:
            self._tasks.emit(request_id, self._jobs[request_id].abort("cancelled"))
        return self._take_events()

    def step(self, split: SplitBatch = lambda batch: [batch]) -> Events:
        """While every job is waiting for a grammar, the disk or its tasks, the model does not run."""
        cache = self._scheduler.cache
        self._run_tasks()
        started = self.clock()
        scheduled = self._scheduler.schedule()
        if scheduled.chunks:
            for batch in self._by_weights(split(scheduled)):
                model_seconds = self._run(batch)
                self._follow_up(batch, model_seconds)
                self._scheduler.observe(batch, model_seconds, self.clock() - started)
        elif not self._tasks.ready and not cache.wait_for_disk(_IDLE_SECONDS):
            self._grammars.wait(_IDLE_SECONDS)
        cache.exchange_with_disk(has_streams=bool(self._scheduler.running))
        return self._take_events()

    def _by_weights(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        return (
            (part for batch in batches for part in batch.by_weights()) if self._has_other_weights else batches
        )

    def _run_tasks(self) -> None:
        self._grammars.exchange()
        if self._tasks.ready:
            self._tasks.run()
            self._grammars.exchange()

    def _run(self, batch: Batch) -> float:
        """Runs the model, and gives the jobs what they want of its logits. Returns the model's time."""
        self._passes.start(batch, self.clock)
        slices = iter([batch.readouts]) if batch.readouts else self._readouts(batch.chunks)
        first = next(slices, {})
        faults, results, seconds = self._passes.finish(batch, first, self.clock)
        # A fault in a drafted token counts only if that token is accepted, and then its logits show it.
        for chunk in batch.owners(faults):
            self._fail(chunk)
        for chunk in batch.chunks:
            if chunk.sequence in self._scheduler.running:
                self._scheduler.commit(chunk)
        self._deliver(first, results)
        self._sample(slices)
        return seconds

    def _follow_up(self, batch: Batch, model_seconds: float) -> None:
        """Waits briefly for grammars to follow the new tokens, and samples on where a draft was right."""
        patience = min(max(_LEAST_PATIENCE_SECONDS, _PATIENCE * model_seconds), _MOST_PATIENCE_SECONDS)
        deadline = time.monotonic() + patience
        self._grammars.exchange(deadline)
        drafted = [chunk for chunk in batch.chunks if chunk.draft]
        while slices := [readouts for readouts in self._readouts(drafted) if flatten(readouts)]:
            self._sample(slices)
            self._grammars.exchange(deadline)

    def _readouts(self, chunks: Iterable[ScheduledChunk]) -> Iterator[Readouts]:
        """What the jobs want, in slices. Settings can make each row's part as large as its logits."""
        readouts: Readouts = {}
        size = 0
        shared = None  # Most requests ban the same tokens, with one array.
        running = self._scheduler.running
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence not in running:
                continue
            wanted = readouts[chunk] = self._jobs[sequence.request_id].wants(chunk)
            for request in wanted:
                if request.biased is not shared or request.repeated is not None or request.top_logprobs > 0:
                    size += _bytes_for(request)
                    shared = request.biased
            if size >= _SLICE_BYTES:
                yield readouts
                readouts = {}
                size = 0
        if readouts:
            yield readouts

    def _sample(self, slices: Iterable[Readouts]) -> None:
        for readouts in slices:
            self._deliver(readouts, self.program.sample(flatten(readouts)))

    def _deliver(self, readouts: Readouts, results: list[SampleResult]) -> None:
        """Skips the sequences that have ended during the step."""
        has_faults = NOT_FINITE in map(_token_of, results)
        running = self._scheduler.running
        events = self._tasks.events
        end = 0
        for chunk, wanted in readouts.items():
            start = end
            end += len(wanted)
            own = results[start:end]
            if has_faults and NOT_FINITE in map(_token_of, own):
                self._fail(chunk)
            elif chunk.sequence in running:
                request_id = chunk.sequence.request_id
                for event in self._jobs[request_id].accept(chunk, own):
                    events.append((request_id, event))

    def _fail(self, chunk: ScheduledChunk) -> None:
        sequence = chunk.sequence
        if sequence in self._scheduler.running:
            job = self._jobs[sequence.request_id]
            self._tasks.emit(sequence.request_id, job.fail(sequence, NUMERICAL_FAULT))

    def _take_events(self) -> Events:
        """Also forgets the jobs that these events end."""
        events = self._tasks.take_events()
        for request_id, event in events:
            if event.finish_reason and request_id in self._jobs and self._jobs[request_id].is_done:
                del self._jobs[request_id]
                self._task_groups.pop(request_id).close()
                self._grammars.close(request_id)
        return events


def _bytes_for(request: SampleRequest) -> int:
    size = _BYTES_PER_TOP_LOGPROB * max(0, request.top_logprobs)
    for edit in (request.repeated, request.biased, request.biases):
        if edit is not None:
            size += edit.nbytes
    return size
