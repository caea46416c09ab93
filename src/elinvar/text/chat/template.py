"""Chat templates, rendered in Jinja's sandbox with the settings that Transformers uses."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from elinvar.errors import RequestError, SetupError
from elinvar.text.chat.formats import detect_call_format, detect_thinking_format
from elinvar.text.chat.messages import Message, alternating, normalize, with_one_system, with_parsed_calls
from elinvar.text.chat.tools import Tool


class ChatTemplate:
    """A compiled template, with the formats of calls and thinking that its source shows."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime | None = None) -> None:
        """`date` is what the template is told that it is; by default the present."""
        self.call_format = detect_call_format(source)
        self.thinking_format = detect_thinking_format(source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise,
            strftime_now=lambda pattern: (date or datetime.now()).strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] = (),
    ) -> str:
        """The prompt's text. Messages that the template refuses get two more tries, in simpler forms."""
        parsed = [
            with_parsed_calls(message, f"messages[{index}].tool_calls")
            for index, message in enumerate(normalize(messages))
        ]
        fitted = self.call_format.fit_messages(parsed, tools)
        passes_tools = tools and self.call_format.template_takes_tools
        context = {
            "tools": [tool.for_template() for tool in tools] if passes_tools else None,
            "documents": None,
            **(variables or {}),
            "add_generation_prompt": add_generation_prompt,
        }
        first_error = None
        for attempt in (fitted, with_one_system(fitted), alternating(fitted)):
            try:
                return self._template.render(context | {"messages": attempt})
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and can fail in any way.
                first_error = first_error or error
        problem = f"were refused by the model's chat template: {first_error}"
        raise RequestError("messages", problem) from first_error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
