"""One inference request, from its input tensors to its responses, over either transport."""

import asyncio
import uuid
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from elinvar.errors import RequestError
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Event
from elinvar.request.outputs import CompletionOutput, as_part
from elinvar.server.errors import CANCELLED, ApiError, raise_if_failed
from elinvar.server.protocols.triton.codec import DTYPES, Tensor
from elinvar.server.protocols.triton.inputs import Inputs
from elinvar.server.protocols.triton.models import Model
from elinvar.server.service import Service

Outputs: TypeAlias = dict[str, Tensor]


class LiveRequests:
    """The requests in flight, for `stop` to find by their id."""

    def __init__(self) -> None:
        self._live: weakref.WeakSet[Inference] = weakref.WeakSet()

    def add(self, inference: "Inference") -> None:
        self._live.add(inference)

    def cancel(self, request_id: str) -> list["Inference"]:
        if not request_id:
            raise RequestError("stop", "needs the id of the request to stop")
        found = [
            inference for inference in self._live if inference.id == request_id and not inference.finished
        ]
        for inference in found:
            inference.cancel()
        return found


@dataclass(frozen=True)
class _Part:
    """What one response says of one sequence: of its one sample, or of all its beams."""

    row: int
    index: int
    beams: list[CompletionOutput]
    whole: bool
    """It is not streamed, so it may echo the prompt."""
    total_logprobs: list[float]
    generated: int


class Inference:
    """One request, with a prompt for each row. `wanted` names its outputs, or is empty for the default."""

    def __init__(
        self,
        service: Service,
        model: Model,
        request_id: str,
        tensors: Mapping[str, Tensor],
        wanted: Sequence[str],
    ) -> None:
        self.id = request_id
        self.model = model
        self.finished = False
        self._service = service
        self._inputs = Inputs(model, tensors)
        self.is_stop = bool(self._inputs.value("stop"))
        self._cancelled = False
        self._subscription: Subscription | None = None
        # So far, by row and sample of a stream.
        self._total_logprobs: dict[tuple[int, int], float] = defaultdict(float)
        self._generated: dict[tuple[int, int], int] = defaultdict(int)
        for name in wanted:
            if name not in model.outputs:
                raise RequestError(
                    name[:100], f"is not an output of {model.name}: {', '.join(model.outputs)}"
                )
        # By default, these outputs come only if the input beside them is set.
        switches = dict.fromkeys(["cum_log_probs", "output_log_probs"], "return_log_probs")
        switches |= {name: f"return_{name}" for name in ("num_input_tokens", "num_output_tokens")}
        self._wanted = list(wanted) or [
            name for name in model.outputs if name not in switches or self._inputs.value(switches[name])
        ]

    async def start(self, may_stream: bool) -> Subscription:
        logprobs = any(name.endswith("log_probs") for name in self._wanted)
        requests = await asyncio.to_thread(self._inputs.to_requests, self._service, logprobs)
        if self._cancelled:
            raise ApiError(CANCELLED, "the request was cancelled")
        self._streams = [
            may_stream and bool(self._inputs.value("stream", row)) for row in range(len(requests))
        ]
        self._subscription = self._service.submit(
            requests, "triton", self.id or uuid.uuid4().hex, any(self._streams)
        )
        return self._subscription

    def cancel(self) -> None:
        self._cancelled = True
        if self._subscription:
            self._subscription.cancel()

    async def responses(self, subscription: Subscription) -> AsyncGenerator[tuple[Outputs, bool], None]:
        """Yields each row's and sequence's own responses, each with whether it is the request's last."""
        open_samples = [request.params.n for request in subscription.requests]
        with subscription:
            async for arrived in subscription:
                for row, event in arrived:
                    raise_if_failed(event)
                    if event.finish_reason:
                        open_samples[row] -= 1
                    part = None
                    if subscription.requests[row].params.beam_width > 1:
                        part = None if open_samples[row] else self._whole(subscription, row, 0)
                    elif self._streams[row]:
                        part = self._streamed(row, event)
                    elif event.finish_reason:
                        part = self._whole(subscription, row, event.index)
                    if part:
                        self.finished = not any(open_samples)
                        yield self._outputs(subscription, [part]), self.finished

    def gathered(self, subscription: Subscription) -> Outputs:
        """The one response of a finished request, with every sequence along the first axis."""
        self.finished = True
        counts = [
            1 if request.params.beam_width > 1 else request.params.n for request in subscription.requests
        ]
        parts = [
            self._whole(subscription, row, index)
            for row, count in enumerate(counts)
            for index in range(count)
        ]
        return self._outputs(subscription, parts)

    def _streamed(self, row: int, event: Event) -> _Part:
        sample = (row, event.index)
        if event.logprob:
            self._total_logprobs[sample] += event.logprob.logprob
        if event.token_id is not None:
            self._generated[sample] += 1
        totals = [self._total_logprobs[sample]]
        return _Part(row, event.index, [as_part(event)], False, totals, self._generated[sample])

    def _whole(self, subscription: Subscription, row: int, index: int) -> _Part:
        samples = subscription.outputs[row].outputs
        beams = samples if subscription.requests[row].params.beam_width > 1 else [samples[index]]
        totals = [sum(score.logprob for score in beam.logprobs or ()) for beam in beams]
        return _Part(
            row, index, beams, not self._streams[row], totals, max(len(beam.token_ids) for beam in beams)
        )

    def _outputs(self, subscription: Subscription, parts: list[_Part]) -> Outputs:
        values = [self._values(subscription.outputs[part.row].prompt_token_ids, part) for part in parts]
        outputs = {}
        for name in self._wanted:
            spec = self.model.outputs[name]
            dtype = DTYPES[spec.datatype]
            column = [each[name] for each in values]
            if dtype.kind == "O":  # Texts have no batch axis.
                outputs[name] = np.array([text for texts in column for text in texts], dtype)
            else:
                filler = self._pad_id() if name == "output_ids" else 0
                outputs[name] = _padded(column, len(spec.dims), filler, dtype)
        return outputs

    def _pad_id(self) -> int:
        pad_id: int = self._inputs.value("pad_id", default=0)
        return pad_id if 0 <= pad_id < 2**31 else 0

    def _values(self, prompt: list[int], part: _Part) -> dict[str, list[Any]]:
        echoes = part.whole and not self._inputs.value("exclude_input_in_output", part.row)
        echoed_ids = prompt if echoes else []
        echoed_text = self._inputs.value("text_input", part.row, "") if echoes else ""
        return {
            "text_output": [echoed_text + beam.text for beam in part.beams],
            "output_ids": [echoed_ids + beam.token_ids for beam in part.beams],
            "sequence_length": [len(echoed_ids) + len(beam.token_ids) for beam in part.beams],
            "cum_log_probs": part.total_logprobs,
            "output_log_probs": [[score.logprob for score in beam.logprobs or ()] for beam in part.beams],
            "batch_index": [part.row],
            "sequence_index": [part.index],
            "num_input_tokens": [len(prompt)],
            "num_output_tokens": [part.generated],
            "finish_reason": [beam.finish_reason or "" for beam in part.beams],
            "seed": [part.beams[0].seed % 2**64],
        }


def _padded(parts: list[list[Any]], depth: int, filler: int, dtype: np.dtype[Any]) -> Tensor:
    """Stacks lists of values, or lists of such lists, whose lengths may differ."""
    longest = [max(len(line) for part in parts for line in part)] if depth == 2 else []
    # [parts, beams], or at depth 2 [parts, beams, tokens]
    stacked = np.full((len(parts), max(map(len, parts)), *longest), filler, dtype)
    for target, part in zip(stacked, parts, strict=True):
        if depth == 1:
            target[: len(part)] = part
        else:
            for line, values in zip(target, part, strict=False):
                line[: len(values)] = values
    return stacked
