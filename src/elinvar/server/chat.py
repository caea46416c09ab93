"""The chat layer that Chat Completions, Responses and Messages share."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from elinvar.errors import RequestError
from elinvar.frontend.reply_grammar import reply_grammar
from elinvar.request.request import Request
from elinvar.sampling.grammar import format_part
from elinvar.sampling.params import SamplingParams
from elinvar.server.service import Service
from elinvar.text.chat.messages import normalize
from elinvar.text.chat.reply import THINK, THINK_END, ReplyForm
from elinvar.text.chat.tools import HERMES, ToolUse


@dataclass(frozen=True)
class Turn:
    """A request, and how its text is to be read."""

    request: Request
    form: ReplyForm

    def call_id(self, seed: int, index: int) -> str:
        """Like the rest of an answer, a function of its request. It differs from turn to turn."""
        return (
            "call_" + hashlib.sha256(repr((list(self.request.prompt), seed, index)).encode()).hexdigest()[:24]
        )


@dataclass(frozen=True)
class Chat:
    """Messages in the form of Chat Completions. The methods are slow, and belong in a thread."""

    messages: list[dict[str, Any]]
    tools: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continues_last: bool = False
    """The last message is the start of the reply."""
    add_special_tokens: bool = False

    def render(self, service: Service) -> str:
        template = service.input_processor.template(with_tools=bool(self.tools.shown))
        if not self.continues_last:
            return template.render(
                self.messages, self.add_generation_prompt, self.variables, self.tools.shown
            )
        *earlier, last = normalize(self.messages)
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise RequestError("messages", "can be continued only if the last is an assistant's text")
        return template.render(earlier, True, self.variables, self.tools.shown) + str(last["content"])

    def encode(self, service: Service) -> list[int]:
        return service.encode(self.render(service), "messages", self.add_special_tokens)

    def resolve(
        self, service: Service, params: SamplingParams, cut: Callable[[list[int]], list[int]] = list
    ) -> Turn:
        text, tokenizer = self.render(service), service.input_processor.tokenizer
        prompt = cut(service.encode(text, "messages", self.add_special_tokens))
        template, answer = (
            service.input_processor.template(with_tools=bool(self.tools.shown)),
            format_part(params),
        )
        has_thought = self.continues_last or text.rstrip().endswith(THINK_END)
        form = ReplyForm(
            thinking=None
            if not template.thinks or has_thought
            else "has begun"
            if text.rstrip().endswith(THINK)
            else "may begin",
            calls=(template.call_format or HERMES) if self.tools.callable else None,
            names={tool.name for tool in self.tools.callable},
            has_format=answer is not None,
        )
        request = service.request(
            prompt, params, "messages", grammar=reply_grammar(tokenizer, form, self.tools, answer)
        )
        shown = [token for token in map(tokenizer.control_id, form.markers) if token is not None]
        return Turn(replace(request, shown_ids=tuple(shown)), form)
