"""The Python API for asyncio programs. The engine runs in a worker process."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from elinvar.errors import UnavailableError
from elinvar.frontend.assistant_message import parse_outputs
from elinvar.frontend.chat_request import Conversation
from elinvar.frontend.client import EngineClient
from elinvar.frontend.inputs import InputProcessor, Params, Prompt
from elinvar.frontend.pauser import PauseMode, Pauser
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import Floats, gather
from elinvar.frontend.pooling_calls import EmbedCall, RerankCall, Truncate
from elinvar.frontend.updater import Updater
from elinvar.frontend.updates.catalog import AdapterNames, names_for_each
from elinvar.frontend.updates.tensors import Source
from elinvar.request.events import Event
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.request.outputs import RequestOutput, RerankOutput, ScoreGatherer, add_event, empty_output
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams
from elinvar.text.chat.tools import read_tools

_T = TypeVar("_T")


class AsyncLLM:
    """`LLM`'s methods as coroutines, with the engine in a worker process.

    Use it as `async with AsyncLLM(...) as llm`, or call `start` and `close`. Concurrent calls are
    batched together, and cancelling a call frees its slot.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = EngineClient(os.fspath(model), EngineOptions(**options))
        self._updater = Updater(self._engine)
        self._pauser = Pauser(self._engine)
        self._started: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Loads the model. The first request does this too."""
        self._started = self._started or asyncio.create_task(self._engine.start())
        await asyncio.shield(self._started)

    async def close(self) -> None:
        """Ends the worker. Unfinished answers end with an error."""
        if self._started:
            self._started.cancel()
            await asyncio.wait([self._started])
        self._engine.close()
        self._pauser.resume()
        await self._engine.wait_closed()
        if hasattr(self._engine, "input_processor"):
            self._engine.input_processor.close()

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    @property
    def fingerprint(self) -> str:
        """Names all that decides an answer besides its request."""
        self._check_started()
        return self._engine.fingerprint()

    @property
    def adapters(self) -> dict[str, str]:
        """The fingerprint of each LoRA adapter that calls may name."""
        self._check_started()
        return self._engine.catalog.fingerprints()

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        adapter: AdapterNames = None,
    ) -> list[RequestOutput]:
        """Continues one prompt or many, as `LLM.generate` does."""
        inputs = _snapshot((prompts, sampling_params))
        adapter = _snapshot(adapter)
        requests = await self._process(lambda processor: processor.completions(*inputs))
        return await self._collect(requests, adapter)

    async def chat(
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
    ) -> list[RequestOutput]:
        """Answers one conversation or many, as `LLM.chat` does."""
        tool_use = read_tools(tools, tool_choice, parallel_tool_calls)
        inputs = _snapshot(
            (
                messages,
                sampling_params,
                chat_template_kwargs,
                None if tools is None else tool_use,
                reasoning_effort,
            )
        )
        adapter = _snapshot(adapter)
        chats = await self._process(lambda processor: processor.chats(*inputs))
        outputs = await self._collect([chat.request for chat in chats], adapter)
        return outputs if tools is None else await asyncio.to_thread(parse_outputs, chats, outputs)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, adapter: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """The events of one completion. Closing the generator cancels it."""
        inputs = _snapshot(([prompt], sampling_params))
        return self._stream(lambda processor: processor.completions(*inputs), adapter)

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: str | None = None,
    ) -> AsyncGenerator[Event, None]:
        """The events of one chat answer. Closing the generator cancels it."""
        inputs = _snapshot(([list(messages)], sampling_params, chat_template_kwargs))
        return self._stream(lambda processor: [chat.request for chat in processor.chats(*inputs)], adapter)

    async def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: Truncate = False,
    ) -> Floats:
        """An embedder's vectors, as `LLM.embed` gives them."""
        call = EmbedCall(_snapshot(texts), prompt_name, prompt, dimensions, normalize, truncate)
        return call.result(await self._pool(call.requests))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        raw_scores: bool | None = None,
        truncate: Truncate = False,
    ) -> list[RerankOutput]:
        """The documents with a reranker's scores, as `LLM.rerank` gives them."""
        call = RerankCall(query, documents, top_n, prompt_name, prompt, raw_scores, truncate)
        return call.result(await self._pool(call.requests))

    async def load_lora_adapter(
        self, name: str, source: Source, *, config: object = None, replace: bool = False
    ) -> None:
        """As `LLM.load_lora_adapter`. Tensors must not change until it returns."""
        await self.start()
        await self._updater.load_adapter(name, source, config, replace)

    async def unload_lora_adapter(self, name: str) -> None:
        """Calls that have begun with it go on with it."""
        await self.start()
        await self._updater.unload_adapter(name)

    async def update_weights(self, source: Source) -> None:
        """As `LLM.update_weights`. Tensors must not change until it returns."""
        await self.start()
        await self._updater.update_weights(source)

    async def pause(self, mode: PauseMode = "keep") -> None:
        """Makes calls wait for `resume`, as `LLM.pause` does."""
        await self.start()
        await self._pauser.pause(mode)

    async def resume(self) -> None:
        self._pauser.resume()

    async def reset_prefix_cache(self) -> None:
        """Forgets the prefixes in memory that no call is using. No update needs this."""
        await self._updater.reset_prefix_cache()

    def _check_started(self) -> None:
        if not self._engine.loads:
            raise UnavailableError("the fingerprint is known once the engine has started")

    async def _pool(self, make_requests: Callable[[InputProcessor], PoolingBatch]) -> Floats:
        return await gather(await self._process(make_requests), partial(self._engine.submit, streamed=False))

    async def _stream(
        self, make_requests: Callable[[InputProcessor], list[Request]], adapter: str | None
    ) -> AsyncGenerator[Event, None]:
        requests = await self._process(make_requests)
        async with aclosing(self._run(requests, [adapter], streamed=True)) as events:
            async for _, event in events:
                yield event

    async def _collect(self, requests: list[Request], adapter: AdapterNames) -> list[RequestOutput]:
        names = names_for_each(adapter, len(requests))
        fingerprints = {name: self._engine.fingerprint(name) for name in set(names)}
        outputs = [
            empty_output(request, fingerprints[name]) for request, name in zip(requests, names, strict=True)
        ]
        async with aclosing(self._run(requests, names, streamed=False)) as events:
            async for position, event in events:
                add_event(outputs[position], event)
        return outputs

    async def _run(
        self, requests: list[Request], adapters: list[str | None], streamed: bool
    ) -> AsyncGenerator[tuple[int, Event], None]:
        """Yields each event with its request's position."""
        gatherers = [ScoreGatherer(request) for request in requests]
        with self._engine.submit(requests, streamed, adapters) as subscription:
            async for arrived in subscription:
                for position, event in arrived:
                    if shown := gatherers[position].take(event):
                        yield position, shown

    async def _process(self, call: Callable[[InputProcessor], _T]) -> _T:
        """Calls the input processor in a thread, once the engine has started, and waits out any pause."""
        await self.start()
        made = await asyncio.to_thread(call, self._engine.input_processor)
        await self._pauser.wait_until_resumed()
        return made


def _snapshot(value: Any) -> Any:
    """A copy of a call's arguments, which the caller may change before a thread gets to read them."""
    if isinstance(value, list) and value and isinstance(value[0], int):
        return value.copy()  # Token ids, which may be many.
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, SamplingParams):
        return replace(value)
    return value
