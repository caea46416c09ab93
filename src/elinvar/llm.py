"""The synchronous Python API. The engine runs in the caller's own process and thread."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from elinvar.errors import SetupError
from elinvar.frontend.assistant_message import parse_outputs
from elinvar.frontend.chat_request import Conversation
from elinvar.frontend.inputs import InputProcessor, Params, Prompt
from elinvar.frontend.placement import placement
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import Floats, Results
from elinvar.frontend.pooling_calls import EmbedCall, RerankCall, Truncate
from elinvar.frontend.progress import progress_bar
from elinvar.model.loading.loader import find_model
from elinvar.request.events import Event
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.request.outputs import RequestOutput, RerankOutput, ScoreGatherer, add_event, empty_output
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams
from elinvar.text.chat.tools import read_tools


class LLM:
    """A model for offline work. `options` are the engine's flags, such as `quantization="int8"`.

    Calls from several threads are safe, and are batched together.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._options = EngineOptions(**options)
        if self._options.replicas > 1:
            raise SetupError("--replicas is for `serve`, `batch` and AsyncLLM")
        folder = find_model(
            os.fspath(model), self._options.revision, self._options.tokenizer, self._options.task
        )
        with progress_bar("Loading") as on_progress:
            self._engine = placement(os.fspath(model), folder, self._options).build_here(on_progress)
        self._input_processor = InputProcessor(
            folder, self._engine.tokenizer, self._options, self._engine.info
        )
        self._ids = itertools.count()
        self._inboxes: dict[int, deque[tuple[int, Event]]] = {}
        """By request id: where the events of the call that made it go."""
        self._abandoned: deque[int] = deque()
        """The ids of calls that have ended, for the next step to cancel."""
        self._lock = threading.Lock()

    @property
    def fingerprint(self) -> str:
        """Names all that decides an answer besides its request."""
        return self._engine.info.fingerprint

    def sampling_params(self, **settings: Any) -> SamplingParams:
        """`SamplingParams(**settings)`, over the model's own defaults if `generation_config` is on."""
        return self._input_processor.params(**settings)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, progress: bool = True
    ) -> list[RequestOutput]:
        """Continues one prompt or many, each a text or token ids. All are checked before any runs."""
        return self._collect(self._input_processor.completions(prompts, sampling_params), progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation or many.

        The tool arguments and `reasoning_effort` are those of Chat Completions. With `tools`, even an empty
        list, each sample's `message`, `tool_calls` and `reasoning_content` are what that route gives.
        """
        tool_use = read_tools(tools, tool_choice, parallel_tool_calls)
        chats = self._input_processor.chats(
            messages,
            sampling_params,
            chat_template_kwargs,
            None if tools is None else tool_use,
            reasoning_effort,
        )
        outputs = self._collect([chat.request for chat in chats], progress)
        return outputs if tools is None else parse_outputs(chats, outputs)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[Event, None, None]:
        """The events of one completion. Closing the generator cancels it."""
        return self._stream(self._input_processor.completions([prompt], sampling_params))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Event, None, None]:
        """The events of one chat answer. Closing the generator cancels it."""
        (chat,) = self._input_processor.chats([list(messages)], sampling_params, chat_template_kwargs)
        return self._stream([chat.request])

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: Truncate = False,
        progress: bool = True,
    ) -> Floats:
        """An embedder's float32 vectors: a row for each text or list of token ids, or one vector for one.

        `prompt`, or the model's prompt of that name, goes before each text. `dimensions` keeps only the
        first so many, and `normalize` is by default as the model's files say. A text that is too long is
        refused, unless `truncate` drops its end (True or "right") or its start ("left").
        """
        call = EmbedCall(texts, prompt_name, prompt, dimensions, normalize, truncate)
        return call.result(self._pool(call.requests(self._input_processor), "Embedding", progress))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        raw_scores: bool | None = None,
        truncate: Truncate = False,
        progress: bool = True,
    ) -> list[RerankOutput]:
        """The documents with a reranker's scores, the best first.

        Scores are logits if `raw_scores` is True, and from 0 to 1 if it is False. By default they are as
        the model's files say. The prompt and `truncate` are as in `embed`; the longer of a pair is cut first.
        """
        call = RerankCall(query, documents, top_n, prompt_name, prompt, raw_scores, truncate)
        return call.result(self._pool(call.requests(self._input_processor), "Reranking", progress))

    def _pool(self, batch: PoolingBatch, label: str, progress: bool) -> Floats:
        results = Results(batch)
        with progress_bar(label, progress) as on_progress, closing(self._run(batch)) as events:
            for finished, (position, event) in enumerate(events, 1):
                results.add(position, event)
                on_progress(finished / len(batch))
        return results.rows

    def _stream(self, requests: list[Request]) -> Generator[Event, None, None]:
        with closing(self._run(requests)) as events:
            for _, event in events:
                yield event

    def _collect(self, requests: list[Request], progress: bool) -> list[RequestOutput]:
        outputs = [empty_output(request) for request in requests]
        total = sum(request.params.n for request in requests)
        finished = 0
        with progress_bar("Generating", progress) as on_progress, closing(self._run(requests)) as events:
            for position, event in events:
                add_event(outputs[position], event)
                if event.finish_reason:
                    finished += 1
                    on_progress(finished / total)
        return outputs

    def _run(self, requests: list[Request] | PoolingBatch) -> Generator[tuple[int, Event], None, None]:
        """Yields each event with its request's position.

        Whichever caller needs an event runs the next step for everyone.
        """
        added = 0
        inbox: deque[tuple[int, Event]] = deque()
        submission = id(inbox)
        positions: dict[int, int] = {}
        gatherers: dict[int, ScoreGatherer] = {}
        unfinished = 0
        try:
            while added < len(requests) or unfinished:
                with self._lock:
                    # A short queue keeps scheduling cheap, however many prompts there are.
                    while added < len(requests) and unfinished < 2 * self._options.max_num_seqs:
                        request = requests[added]
                        request_id = next(self._ids)
                        positions[request_id] = added
                        gatherers[request_id] = ScoreGatherer(request)
                        self._inboxes[request_id] = inbox
                        self._engine.add(request_id, request, submission)
                        unfinished += request.params.n
                        added += 1
                    if not inbox:
                        self._step()
                while inbox:
                    request_id, event = inbox.popleft()
                    if event.finish_reason:
                        unfinished -= 1
                    if shown := gatherers[request_id].take(event):
                        yield positions[request_id], shown
        finally:
            # The garbage collector may run this in the middle of a step, so it cannot take the lock.
            self._abandoned.extend(positions)

    def _step(self) -> None:
        while self._abandoned:
            request_id = self._abandoned.popleft()
            self._engine.cancel(request_id)
            self._inboxes.pop(request_id, None)
        for request_id, event in self._engine.step():
            self._inboxes[request_id].append((request_id, event))
