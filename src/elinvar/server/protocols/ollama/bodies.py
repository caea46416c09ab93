"""The bodies of Ollama's requests."""

import re
from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import ANY_OBJECT
from elinvar.server.protocols.ollama.history import Message
from elinvar.server.protocols.ollama.options import sampling_settings
from elinvar.server.serializing import Json

_ZERO_DURATION = re.compile(r"[+-]?([0.]+[a-zµ]*)+")


class NamingBody(ModelBody):
    """A request about a model. Older clients send `name`."""

    name: str | None = None
    stream: bool | None = None


class RunningBody(ModelBody):
    """A request that runs a model, or without any input only loads or unloads it."""

    options: Json | None = None
    keep_alive: Any = None
    truncate: bool | None = None

    @property
    def unloads(self) -> bool:
        """Whether `keep_alive` is zero, as a number or as a duration such as "0s"."""
        if isinstance(self.keep_alive, str):
            return len(self.keep_alive) < 20 and _ZERO_DURATION.fullmatch(self.keep_alive) is not None
        return bool(self.keep_alive == 0)

    def check(self, served: ServedModel) -> None:
        """Checks the name, and logs the fields that Ollama would pass over too."""
        served.check_name(self.model)
        self.refuse_unsupported()
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.UNSUPPORTED:
                served.left_out.add(name)


class GenerationBody(RunningBody):
    UNSUPPORTED: ClassVar[Harmless] = {"_debug_render_only": (False,)}

    stream: bool | None = None
    format: Any = None
    think: Any = None
    shift: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @property
    def is_streamed(self) -> bool:
        return self.stream is not False

    def sampling_params(self, served: ServedModel) -> SamplingParams:
        alternatives = checks.integer("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        if alternatives and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return served.input_processor.params(
            **sampling_settings(served, self.options),
            json_schema=self._schema(),
            logprobs=alternatives if self.logprobs else None,
        )

    def _schema(self) -> object:
        if self.format in (None, ""):
            return None
        if self.format == "json":
            return ANY_OBJECT
        if not isinstance(self.format, dict):
            raise RequestError("format", 'must be "json" or a JSON schema')
        return self.format


class ChatBody(GenerationBody):
    UNSUPPORTED: ClassVar[Harmless] = GenerationBody.UNSUPPORTED | {"images": ([],), "prompt": ("",)}

    messages: list[Message] | None = None
    tools: list[Json] | None = None


class GenerateBody(GenerationBody):
    UNSUPPORTED: ClassVar[Harmless] = GenerationBody.UNSUPPORTED | {"messages": ([],), "tools": ([],)}

    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: Any = None
    raw: bool | None = None
    images: list[Any] | None = None


class EmbedBody(RunningBody):
    UNSUPPORTED: ClassVar[Harmless] = {"prompt": ("",)}

    input: Any = None
    dimensions: int | None = None


class EmbeddingsBody(RunningBody):
    """That of the older route, for one text."""

    UNSUPPORTED: ClassVar[Harmless] = {"input": ("", []), "dimensions": (0,)}

    prompt: str | None = None
