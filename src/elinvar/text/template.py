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

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import RequestError, SetupError
from elinvar.text.messages import Message, alternating, normalize, with_one_system


def read_template(folder: ModelFolder) -> str | None:
    if (source := folder.read_text("chat_template.jinja")) is not None:
        return source.replace("\r\n", "\n")
    stored = folder.tokenizer_config.get("chat_template") or folder.read_json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(stored, list):
        stored = {
            entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)
        }.get("default")
    return stored if isinstance(stored, str) else None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_raise, strftime_now=_format_now)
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
    ) -> str:
        """Messages that the template refuses as they are get two more tries, in simpler forms."""
        normalized = normalize(messages)
        given = {
            "tools": None,
            "documents": None,
            **(variables or {}),
            "add_generation_prompt": add_generation_prompt,
        }
        errors = []
        for form in (normalized, with_one_system(normalized), alternating(normalized)):
            try:
                return self._template.render(given | {"messages": form})
            except Exception as error:  # A template is a program, and can fail in any way.
                errors.append(error)
        raise RequestError("messages", f"were refused by the model's chat template: {errors[0]}") from errors[
            0
        ]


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


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
