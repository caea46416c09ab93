"""One inference request, from its submission to its responses, over either transport."""

import uuid
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from elinvar.errors import RequestError
from elinvar.frontend.answers import Part
from elinvar.request.events import Event
from elinvar.request.outputs import as_part
from elinvar.server.errors import CANCELLED, ApiError
from elinvar.server.generation import Generation
from elinvar.server.protocols.triton.outputs import Entry, Outputs, output_tensors
from elinvar.server.protocols.triton.reading import Prepared
from elinvar.server.service import Service


class LiveRequests:
    """The requests in flight, for `stop` to find by their id."""

    def __init__(self) -> None:
        self._live: weakref.WeakSet[Inference] = weakref.WeakSet()
        self._stopped_meanwhile: dict[int, set[str]] = {}

    @contextmanager
    def preparing(self) -> Iterator[set[str]]:
        """Gathers the ids that are stopped during the block, in which a request's own is not yet known."""
        stopped_ids: set[str] = set()
        self._stopped_meanwhile[id(stopped_ids)] = stopped_ids
        try:
            yield stopped_ids
        finally:
            del self._stopped_meanwhile[id(stopped_ids)]

    def start(
        self, service: Service, prepared: Prepared, stopped_ids: set[str], may_stream: bool
    ) -> "Inference":
        if prepared.id in stopped_ids:
            raise ApiError(CANCELLED, "the request was cancelled")
        streams = [may_stream and row.stream for row in prepared.rows]
        requests = [row.request for row in prepared.rows]
        generation = service.submit(requests, "triton", prepared.id or uuid.uuid4().hex, any(streams))
        inference = Inference(prepared, generation, streams)
        self._live.add(inference)
        return inference

    def cancel(self, request_id: str) -> list["Inference"]:
        if not request_id:
            raise RequestError("stop", "needs the id of the request to stop")
        for stopped_ids in self._stopped_meanwhile.values():
            stopped_ids.add(request_id)
        found = [each for each in self._live if each.prepared.id == request_id and not each.finished]
        for inference in found:
            inference.generation.subscription.cancel()
        return found


class Inference:
    """One request, with a prompt for each row. `streams` says which rows are streamed."""

    def __init__(self, prepared: Prepared, generation: Generation, streams: list[bool]) -> None:
        self.prepared = prepared
        self.generation = generation
        self.finished = False
        self._streams = streams
        # So far, by row and sample of a stream.
        self._total_logprobs: dict[tuple[int, int], float] = defaultdict(float)
        self._generated: dict[tuple[int, int], int] = defaultdict(int)
        for row, answer in enumerate(generation.answers):
            answer.is_kept = self._has_beams(row) or not streams[row]

    async def responses(self) -> AsyncGenerator[tuple[Outputs, bool], None]:
        """Yields each row's and sequence's own responses, each with whether it is the request's last."""
        generation = self.generation
        open_samples = [request.params.n for request in generation.requests]
        unfinished = sum(open_samples)
        with generation:
            async for page in generation.pages():
                for row, event in page:
                    if event.finish_reason:
                        open_samples[row] -= 1
                        unfinished -= 1
                    if not generation.answers[row].is_kept:
                        outputs = output_tensors(self.prepared, [self._streamed(row, event)])
                    elif self._has_beams(row) and not open_samples[row]:
                        outputs = await generation.aside(self._whole_outputs, [(row, 0)])
                    elif not self._has_beams(row) and event.finish_reason:
                        outputs = await generation.aside(self._whole_outputs, [(row, event.index)])
                    else:
                        continue
                    self.finished = not unfinished
                    yield outputs, self.finished

    async def gathered(self) -> Outputs:
        """The one response of a collected request, with every sequence along the first axis."""
        self.finished = True
        sequences = [
            (row, index)
            for row, request in enumerate(self.generation.requests)
            for index in range(1 if self._has_beams(row) else request.params.n)
        ]
        return await self.generation.aside(self._whole_outputs, sequences)

    def _has_beams(self, row: int) -> bool:
        return self.generation.requests[row].params.beam_width > 1

    def _streamed(self, row: int, event: Event) -> Entry:
        sample = (row, event.index)
        if event.logprob:
            self._total_logprobs[sample] += event.logprob.logprob
        if event.token_id is not None:
            self._generated[sample] += 1
        totals = [self._total_logprobs[sample]]
        prompt_length = len(self.generation.requests[row].prompt)
        return Entry(row, event.index, [as_part(event)], totals, self._generated[sample], prompt_length)

    def _whole_outputs(self, sequences: list[tuple[int, int]]) -> Outputs:
        return output_tensors(self.prepared, [self._whole(row, index) for row, index in sequences])

    def _whole(self, row: int, index: int) -> Entry:
        answer = self.generation.answers[row]
        prompt = answer.request.prompt
        beams: list[Part] = [*answer.samples] if self._has_beams(row) else [answer.samples[index]]
        totals = [sum(score.logprob for score in beam.logprobs or ()) for beam in beams]
        generated = max(len(beam.token_ids) for beam in beams)
        echo = self.prepared.rows[row].echo
        if echo is None or self._streams[row]:
            return Entry(row, index, beams, totals, generated, len(prompt))
        return Entry(row, index, beams, totals, generated, len(prompt), prompt, echo)
