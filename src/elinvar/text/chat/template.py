"""Chat templates, rendered in Jinja's sandbox with the settings that Transformers uses."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from elinvar.errors import RequestError, SetupError
from elinvar.text.chat.effort import Efforts
from elinvar.text.chat.fitting import RefusalError, render_whole
from elinvar.text.chat.formats import detect_call_format, detect_channel_format, detect_thinking_format
from elinvar.text.chat.messages import Message, normalize, thinking_keys, with_parsed_calls, with_thinking_as
from elinvar.text.chat.reply import ReplyParser, ReplySpec
from elinvar.text.chat.rewrites import Messages
from elinvar.text.chat.tools import Tool

# Marks the end of a message that is to be continued. It is Transformers', which some templates look for.
_CONTINUE = "CONTINUE_FINAL_MESSAGE_TAG "

Hide: TypeAlias = Callable[[Any], Any]
"""Takes JSON that a client supplied, and gives what the template sees of it. See provenance.py."""


class ChatTemplate:
    """A compiled template, with the formats of calls and thinking that its source shows."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime | None = None) -> None:
        """`date` is what the template is told that it is; by default the present."""
        self.source = source
        self.call_format = detect_call_format(source)
        self.thinking_format = detect_thinking_format(source)
        self.channel_format = detect_channel_format(source)
        self.efforts = Efforts(source, self.channel_format.efforts if self.channel_format else ())
        self._thinking_is_text = self.thinking_format and self.thinking_format.is_only_text_to(source)
        self._thinking_keys = thinking_keys(source)
        self._template = compile_template(source, special_tokens, date)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] = (),
        hide: Hide = lambda value: value,
    ) -> str:
        """The prompt's text. Messages are rewritten if the template would refuse them, or drop any."""
        variables = hide(variables or {})
        tools = [_hidden_tool(tool, hide) for tool in tools]

        def render(form: Messages, shown: Sequence[Tool]) -> str:
            passes_tools = shown and self.call_format.template_takes_tools
            context = {
                "tools": [tool.for_template() for tool in shown] if passes_tools else None,
                "documents": None,
                **variables,
                "add_generation_prompt": add_generation_prompt,
                "messages": form,
            }
            try:
                return self._template.render(context)
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and can fail in any way.
                raise RefusalError(error) from error

        has_own_tools = any(str(name).endswith("tools") for name in variables)
        prepared = self._prepared(messages, hide)
        return render_whole(render, self.call_format, prepared, tools, not has_own_tools)

    def render_continued(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] = (),
        hide: Hide = lambda value: value,
    ) -> str:
        """The prompt up to the end of the last message's text, for the reply to go on from there."""
        *earlier, last = normalize(messages)
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise RequestError("messages", "can be continued only if the last is an assistant's text")
        marked = last | {"content": last["content"] + _CONTINUE}
        whole = self.render([*earlier, marked], False, variables, tools, hide)
        prompt, mark, rest = whole.rpartition(_CONTINUE.strip())
        if not mark:
            raise RequestError("messages", "cannot be continued: the model's chat template changes the last")
        # A template that trims the mark's space would have trimmed the text.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _prepared(self, messages: Sequence[Message], hide: Hide) -> Messages:
        prepared = []
        for index, given in enumerate(normalize(messages)):
            message = with_parsed_calls(given, f"messages[{index}].tool_calls")
            if message["role"] == "assistant":
                message = with_thinking_as(self._without_headers(message), self._thinking_keys)
            prepared.append(hide(message))
        if self.thinking_format and self._thinking_is_text:
            return self.thinking_format.with_thinking_as_text(prepared)
        return prepared

    def _without_headers(self, message: dict[str, Any]) -> dict[str, Any]:
        """Takes apart a reply in channels that comes back as it was written."""
        channels = self.channel_format
        if not channels:
            return message
        headers = (channels.thinking.start, "".join(channels.answer_header).strip())
        if not message["content"].lstrip().startswith(headers):
            return message
        pieces = ReplyParser(ReplySpec(thinking=channels.thinking, channels=channels)).push(
            message["content"], is_last=True
        )
        thinking, text = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("thinking", "text"))
        return message | {"content": text} | ({"reasoning_content": thinking} if thinking else {})


def compile_template(
    source: str, special_tokens: Mapping[str, str], date: datetime | None = None
) -> jinja2.Template:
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
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template has an error on line {error.lineno}: {error.message}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _hidden_tool(tool: Tool, hide: Hide) -> Tool:
    shown = hide({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
    return replace(tool, **shown)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
