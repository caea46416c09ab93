"""The synchronous Python API. The engine runs in the caller's own process and thread."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from elinvar.errors import SetupError
from elinvar.frontend.assistant_message import parse_outputs
from elinvar.frontend.chat_request import Conversation
from elinvar.frontend.inputs import InputProcessor, Params, Prompt
from elinvar.frontend.local_client import LocalClient
from elinvar.frontend.pauser import PauseMode
from elinvar.frontend.placement import placement
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import Floats, Results
from elinvar.frontend.pooling_calls import EmbedCall, RerankCall, Truncate
from elinvar.frontend.progress import progress_bar
from elinvar.frontend.updates.adapters import find_with_adapters
from elinvar.frontend.updates.catalog import AdapterNames, names_for_each
from elinvar.frontend.updates.tensors import Source
from elinvar.request.events import Event
from elinvar.request.options import DEFAULT_MODEL, EngineOptions, adapter_name
from elinvar.request.outputs import RequestOutput, RerankOutput, add_event, empty_output
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams
from elinvar.text.chat.tools import read_tools


class LLM:
    """A model for offline work. `options` are the engine's flags, such as `quantization="int8"`.

    Calls from several threads are safe, and are batched together.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        given = EngineOptions(**options)
        if given.replicas > 1:
            raise SetupError("--replicas is for `serve`, `batch` and AsyncLLM")
        found = find_with_adapters(os.fspath(model), given)
        self._options = found.options
        with progress_bar("Loading") as on_progress:
            built = placement(found.model, found.folder, self._options).build_here(on_progress)
        self._engine = built.engine
        self._input_processor = InputProcessor(
            found.folder, self._engine.tokenizer, self._options, self._engine.info
        )
        self._client = LocalClient(found, built)

    @property
    def fingerprint(self) -> str:
        """Names all that decides an answer besides its request."""
        return self._client.fingerprint

    @property
    def adapters(self) -> dict[str, str]:
        """The fingerprint of each LoRA adapter that calls may name."""
        return self._client.adapters

    def sampling_params(self, **settings: Any) -> SamplingParams:
        """`SamplingParams(**settings)`, over the model's own defaults if `generation_config` is on."""
        return self._input_processor.params(**settings)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        adapter: AdapterNames = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or many, each a text or token ids. All are checked before any runs.

        `adapter` is the name of a LoRA adapter, or a list with a name or None for each prompt.
        """
        return self._collect(self._input_processor.completions(prompts, sampling_params), adapter, progress)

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
        adapter: AdapterNames = None,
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
        outputs = self._collect([chat.request for chat in chats], adapter, progress)
        return outputs if tools is None else parse_outputs(chats, outputs)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, adapter: str | None = None
    ) -> Generator[Event, None, None]:
        """The events of one completion. Closing the generator cancels it."""
        return self._stream(self._input_processor.completions([prompt], sampling_params), adapter)

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> Generator[Event, None, None]:
        """The events of one chat answer. Closing the generator cancels it."""
        (chat,) = self._input_processor.chats([list(messages)], sampling_params, chat_template_kwargs)
        return self._stream([chat.request], adapter)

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

    def load_lora_adapter(
        self, name: str, source: Source, *, config: object = None, replace: bool = False
    ) -> None:
        """Loads a LoRA adapter from PEFT's folder, or from tensors with their `LoraConfig` as `config`.

        With `replace`, it may take the name of another. If this raises, nothing has changed.
        """
        self._client.updater.load_adapter(adapter_name(name), source, config, replace)

    def unload_lora_adapter(self, name: str) -> None:
        """Calls that have begun with it go on with it."""
        self._client.updater.unload_adapter(name)

    def update_weights(self, source: Source) -> None:
        """Takes all of the model's weights from a folder, or from tensors by their names.

        Calls that have begun end on the weights that they began with. If this raises, nothing has changed.
        """
        self._client.updater.update_weights(source)

    def pause(self, mode: PauseMode = "keep") -> None:
        """Makes other threads' calls wait for `resume`. Running requests stand still with "keep", finish
        first with "wait", and are cancelled with "abort"."""
        self._client.pause(mode)

    def resume(self) -> None:
        self._client.resume()

    def reset_prefix_cache(self) -> None:
        """Forgets the prefixes in memory that no call is using. No update needs this."""
        self._client.reset_prefix_cache()

    def _pool(self, batch: PoolingBatch, label: str, progress: bool) -> Floats:
        results = Results(batch)
        with progress_bar(label, progress) as on_progress, closing(self._client.run(batch)) as events:
            for finished, (position, event) in enumerate(events, 1):
                results.add(position, event)
                on_progress(finished / len(batch))
        return results.rows

    def _stream(self, requests: list[Request], adapter: str | None) -> Generator[Event, None, None]:
        with closing(self._client.run(requests, [adapter])) as events:
            for _, event in events:
                yield event

    def _collect(self, requests: list[Request], adapter: AdapterNames, progress: bool) -> list[RequestOutput]:
        outputs = [empty_output(request) for request in requests]
        total = sum(request.params.n for request in requests)
        finished = 0

        def on_bound(fingerprints: list[str]) -> None:
            for output, fingerprint in zip(outputs, fingerprints, strict=True):
                output.fingerprint = fingerprint

        running = self._client.run(requests, names_for_each(adapter, len(requests)), on_bound)
        with progress_bar("Generating", progress) as on_progress, closing(running) as events:
            for position, event in events:
                add_event(outputs[position], event)
                if event.finish_reason:
                    finished += 1
                    on_progress(finished / total)
        return outputs
