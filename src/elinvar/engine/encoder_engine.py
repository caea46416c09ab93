"""The step of an encoder. It takes each text whole and keeps nothing, so it needs no cache and no jobs."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager

from elinvar.backend.base import LocalProgram
from elinvar.engine.base import Events, SplitBatch
from elinvar.engine.jobs.pooling import pooled_event, unpooled_event
from elinvar.engine.round_robin import RoundRobin
from elinvar.engine.scheduling.batch import Batch, ScheduledChunk
from elinvar.engine.sequence import Sequence
from elinvar.engine.tokens import Tokens
from elinvar.request.events import EngineInfo, Stats
from elinvar.request.request import Request
from elinvar.text.tokenizer import Tokenizer


class EncoderEngine:
    """Packs texts into steps without padding. Submissions take turns, a text each."""

    def __init__(
        self, program: LocalProgram, tokenizer: Tokenizer, info: EngineInfo, step_tokens: int
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.program = program
        self.clock: Callable[[], float] = time.perf_counter
        self._step_tokens = step_tokens
        self._texts: dict[int, Sequence] = {}
        self._queue: RoundRobin[int] = RoundRobin()
        """Request ids, among which are those that were cancelled."""
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._texts)

    @property
    def stats(self) -> Stats:
        return Stats(waiting=len(self._texts), steps=self._steps)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._texts

    def prepare(self) -> None:
        pass

    def add(
        self,
        request_id: int,
        request: Request,
        submission: int = 0,
        sent: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        length = len(request.prompt)
        text = Sequence(
            request_id, Tokens(request.prompt), length, length, submission, pooling=request.pooling
        )
        self._texts[request_id] = text
        self._queue.push(submission, request_id)

    def surround_tasks(self, around: Callable[[int], AbstractContextManager[object]]) -> None:
        pass

    def cancel(self, request_id: int) -> Events:
        return [(request_id, unpooled_event("cancelled"))] if self._texts.pop(request_id, None) else []

    def step(self, split: SplitBatch = lambda batch: [batch]) -> Events:
        events: Events = []
        for batch in split(self._schedule()):
            self.program.step(batch.spans, ())
            for chunk, row in zip(batch.chunks, self.program.logits(), strict=True):
                text = self._texts.pop(chunk.sequence.request_id)
                assert text.pooling
                events.append((text.request_id, pooled_event(text.pooling, row)))
        self._steps += 1
        return events

    def _schedule(self) -> Batch:
        chunks = []
        tokens = 0
        while self._queue and tokens < self._step_tokens:
            if text := self._texts.get(self._queue.pop()):
                chunks.append(ScheduledChunk(text, 0, text.prompt_length))
                tokens += text.prompt_length
        return Batch(chunks, [])
