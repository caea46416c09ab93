"""The staged front, for asyncio programs."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from elinvar.errors import UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.inputs import Conversation, InputProcessor, Params, Prompt
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Event
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.request.outputs import RequestOutput
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams


class AsyncLLM:
    """`LLM`'s methods as coroutines, with the engine in a worker process.

    Use it as `async with AsyncLLM(...) as llm`, or call `start` and `close`. Concurrent calls are
    batched together, and cancelling a call frees its place.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = EngineClient(os.fspath(model), EngineOptions(**options))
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
        if not hasattr(self._engine, "input_processor"):
            raise UnavailableError("the fingerprint is known once the engine has started")
        return self._engine.input_processor.info.fingerprint

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        subscription = await self._submit(
            False, lambda input_processor: input_processor.completions(prompts, sampling_params)
        )
        return await subscription.collect()

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        subscription = await self._submit(
            False,
            lambda input_processor: input_processor.chats(messages, sampling_params, chat_template_kwargs),
        )
        return await subscription.collect()

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[Event, None]:
        return self._stream(lambda input_processor: input_processor.completions([prompt], sampling_params))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Event, None]:
        return self._stream(
            lambda input_processor: input_processor.chats(
                [list(messages)], sampling_params, chat_template_kwargs
            )
        )

    async def _stream(
        self, resolve: Callable[[InputProcessor], list[Request]]
    ) -> AsyncGenerator[Event, None]:
        with await self._submit(True, resolve) as subscription:
            async for events in subscription:
                for _, event in events:
                    yield event

    async def _submit(
        self, streamed: bool, resolve: Callable[[InputProcessor], list[Request]]
    ) -> Subscription:
        await self.start()
        return self._engine.submit(await asyncio.to_thread(resolve, self._engine.input_processor), streamed)
