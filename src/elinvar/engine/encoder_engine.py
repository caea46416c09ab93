"""The step of an encoder. It takes each text whole and keeps nothing, so it needs no cache and no jobs."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager

from elinvar.backend.base import BASE, LocalProgram, Variant
from elinvar.backend.cpu.program import CpuProgram
from elinvar.engine.base import Events, SplitBatch
from elinvar.engine.jobs.pooling import pooled_event, unpooled_event
from elinvar.engine.round_robin import RoundRobin
from elinvar.engine.scheduling.batch import Batch, ScheduledChunk
from elinvar.engine.sequence import Sequence
from elinvar.engine.tokens import Tokens
from elinvar.request.events import EngineInfo, Stats
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer

# A text with more tokens is long. This is the limit of BERT and its like.
_SHORT_TOKENS = 512
# A long text runs for this long in a step, or for as long as the step's short ones took if that is more.
_LEAST_SLICE_SECONDS = 0.01


class EncoderEngine:
    """Packs texts into steps without padding. Submissions take turns, a text each.

    Attention in both directions allows no chunks, and a long text can take a CPU seconds. So there, long
    texts run one at a time in a program of their own, a few operations a step, and short ones pass them.
    """

    def __init__(
        self,
        program: LocalProgram,
        for_long_texts: CpuProgram | None,
        tokenizer: Tokenizer,
        info: EngineInfo,
        step_tokens: int,
    ) -> None:
        """A step takes short texts until it has `step_tokens`. Without `for_long_texts`, all are short."""
        self.info = info
        self.tokenizer = tokenizer
        self.clock: Callable[[], float] = time.perf_counter
        self.program = program
        self._for_long_texts = for_long_texts
        self._step_tokens = step_tokens
        self._texts: dict[int, Sequence] = {}
        self._short: RoundRobin[int] = RoundRobin()
        self._long: RoundRobin[int] = RoundRobin()
        """Both have request ids, among which are those that were cancelled."""
        self._begun: tuple[Batch, Iterator[None]] | None = None
        """The long text that is running, and the rest of its run."""
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._texts)

    @property
    def stats(self) -> Stats:
        running = 1 if self._begun else 0
        return Stats(running=running, waiting=len(self._texts) - running, steps=self._steps)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._texts

    def prepare(self) -> None:
        """It has no grammars."""

    def add(
        self,
        request_id: int,
        request: Request,
        submission: int = 0,
        sent: Mapping[int, Collection[int]] | None = None,
        variant: Variant = BASE,
    ) -> None:
        length = len(request.prompt)
        self._texts[request_id] = Sequence(
            request_id, Tokens(request.prompt), length, length, submission, pooling=request.pooling
        )
        queue = self._long if self._for_long_texts and length > _SHORT_TOKENS else self._short
        queue.push(submission, request_id)

    def discard_prefixes(self, adapter: str = "") -> None:
        """It has no cache."""

    def surround_tasks(self, around: Callable[[int], AbstractContextManager[object]]) -> None:
        """It has no tasks."""

    def cancel(self, request_id: int) -> Events:
        if not self._texts.pop(request_id, None):
            return []
        if self._begun and self._begun[0].chunks[0].sequence.request_id == request_id:
            self._begun = None
        return [(request_id, unpooled_event("cancelled"))]

    def step(self, split: SplitBatch = lambda batch: [batch]) -> Events:
        self._steps += 1
        started = self.clock()
        events: Events = []
        if short := self._take(self._short, self._step_tokens):
            for batch in split(short):
                self.program.step(batch.spans, ())
                events += self._finish(batch, self.program)
        if not self._for_long_texts:
            return events
        if not self._begun and (long := self._take(self._long, 1)):
            self._begun = long, self._for_long_texts.run_in_slices(long.spans)
        if self._begun:
            long, rest = self._begun
            for batch in split(long):
                if self._advance(rest, max(_LEAST_SLICE_SECONDS, self.clock() - started)):
                    self._begun = None
                    events += self._finish(batch, self._for_long_texts)
        return events

    def _take(self, queue: RoundRobin[int], wanted_tokens: int) -> Batch | None:
        chunks = []
        while queue and wanted_tokens > 0:
            if text := self._texts.get(queue.pop()):
                chunks.append(ScheduledChunk(text, 0, text.prompt_length))
                wanted_tokens -= text.prompt_length
        return Batch(chunks, []) if chunks else None

    def _advance(self, run: Iterator[None], seconds: float) -> bool:
        """Returns whether the run has ended."""
        deadline = self.clock() + seconds
        return all(self.clock() < deadline for _ in run)

    def _finish(self, batch: Batch, program: LocalProgram) -> Events:
        events: Events = []
        for chunk, row in zip(batch.chunks, program.logits(), strict=True):
            text = self._texts.pop(chunk.sequence.request_id)
            assert text.pooling
            events.append((text.request_id, pooled_event(text.pooling, row)))
        return events
