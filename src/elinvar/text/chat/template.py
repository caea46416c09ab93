"""Chat templates, rendered in Jinja's sandbox with the settings that Transformers uses."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import RequestError, SetupError
from elinvar.text.chat.messages import Message, alternating, normalize, with_one_system
from elinvar.text.chat.reply import THINK, THINK_END
from elinvar.text.chat.tool_messages import for_template
from elinvar.text.chat.tools import Tool, native_format


def read_template(folder: ModelFolder, name: str = "default") -> str | None:
    """A model may have a second template, named tool_use."""
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (source := folder.read_text(file)) is not None:
        return source.replace("\r\n", "\n")
    stored = folder.tokenizer_config.get("chat_template") or folder.read_json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(stored, list):
        stored = {
            str(entry.get("name")): entry.get("template") for entry in stored if isinstance(entry, dict)
        }
    stored = (stored if isinstance(stored, dict) else {"default": stored}).get(name)
    return stored if isinstance(stored, str) else None


def read_given_template(given: str) -> str:
    """A template's own text, or the path of a file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser().absolute()
    folder = ModelFolder(path.parent)
    source = (
        folder.read_json(path.name).get("chat_template")
        if path.suffix == ".json"
        else folder.read_text(path.name)
    )
    if not isinstance(source, str) or not source.strip():
        raise SetupError(f"--chat-template {given!r} is neither a Jinja template nor a file with one")
    return source.replace("\r\n", "\n")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime | None = None) -> None:
        """`date` is what the template is told that it is; by default the present."""
        self.call_format = native_format(source)
        self.thinks = THINK_END in source or THINK in source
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
        """Messages that the template refuses as they are get two more tries, in simpler forms."""
        normalized = for_template(normalize(messages), self.call_format, tools)
        given = {
            "tools": [tool.described() for tool in tools] if tools and self.call_format else None,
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
