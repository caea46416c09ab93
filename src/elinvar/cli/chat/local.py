"""A chat with a model that this process loads."""

from dataclasses import asdict
from typing import Any

from elinvar.cli.chat.session import Message
from elinvar.cli.flags import only_adapter
from elinvar.cli.terminal import print_answer
from elinvar.llm import LLM
from elinvar.request.options import EngineOptions


class LocalModel:
    def __init__(self, model: str, engine: EngineOptions) -> None:
        self.name = model
        self._adapter = only_adapter(engine)
        self._llm = LLM(model, **asdict(engine))

    def answer(self, messages: list[Message], settings: dict[str, Any], pieces: list[str]) -> str:
        params = self._llm.sampling_params(**settings)
        return print_answer(self._llm.stream_chat(messages, params, adapter=self._adapter), pieces)
