"""The grammar of a chat reply: perhaps thinking, then tool calls or the answer."""

from collections.abc import Iterable
from typing import Any

from elinvar.sampling.grammar import Grammar, Part, checked, joined, json_part, literal
from elinvar.text.chat.reply import THINK, THINK_END, ReplyForm
from elinvar.text.chat.tools import CallFormat, Tool, ToolUse
from elinvar.text.tokenizer import Tokenizer


def reply_grammar(tokenizer: Tokenizer, form: ReplyForm, use: ToolUse, answer: Part | None) -> Grammar | None:
    """`answer` is the format that a reply without calls must have. None if nothing is enforced."""
    enforces_calls = form.calls and (
        use.required or not use.parallel or any(tool.strict for tool in use.callable)
    )
    if not answer and not enforces_calls:
        return None
    writer = _Writer(tokenizer)
    bodies = [] if use.required else ["@answer" if answer else "PROSE"]
    if form.calls:
        bodies.append(writer.calls(form.calls, use, after_prose=not answer and not use.required))
    thinking = f"{writer.up_to(THINK_END)} GAP?" if form.thinking else ""
    if form.thinking == "may begin":
        thinking = f"({writer.spelled([THINK])} {thinking})?"
    # Prose may not begin with what the parser would take for something else.
    openings = [THINK] * (form.thinking == "may begin") + list(form.calls.openings if form.calls else ())
    others = f" & ~(/\\s*/ ({' | '.join(map(literal, openings))}) TEXT)" if openings else ""
    rules = [
        f"start: {thinking} ({' | '.join(bodies)})",
        *writer.rules,
        f"PROSE: TEXT{others}",
        "TEXT: /(?s:.*)/",
        r"GAP: /\n{1,2}/",
    ]
    parts = writer.parts | ({"answer": answer} if answer else {})
    return joined({"lark_grammar": "\n".join(rules)}, not answer and not use.required, **parts)


class _Writer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self.parts: dict[str, Part] = {}
        self._tokenizer = tokenizer

    def spelled(self, texts: Iterable[str]) -> str:
        """A marker that is a control token must be that token."""
        ids = ((text, self._tokenizer.control_id(text)) for text in texts)
        return " ".join(literal(text) if token is None else f"<[{token}]>" for text, token in ids)

    def up_to(self, marker: str, text: str = "TEXT") -> str:
        """Any text, and then the marker, as its own token or in pieces: the parser cannot tell."""
        name, token = f"until_{len(self.rules)}", self._tokenizer.control_id(marker)
        self.rules.append(f"{name}[lazy]: {text} {literal(marker)}")
        return name if token is None else f"({name} | {text} <[{token}]>)"

    def calls(self, form: CallFormat, use: ToolUse, after_prose: bool) -> str:
        calls = [
            self._call(form, tool, index, use.required or tool.strict)
            for index, tool in enumerate(use.callable)
        ]
        self.rules.append("call: " + " | ".join(calls))
        marker = self.spelled([form.marker])
        opening = f"{marker}?" if form.is_bare else self.up_to(form.marker) if after_prose else marker
        if form.is_bare and self._tokenizer.control_id(form.marker) is None:
            opening = ""
        more = f"({self.spelled(form.between)} call)*" if use.parallel else ""
        return f"{opening} {self.spelled(form.first)} call {more} {self.spelled(form.last)}"

    def _call(self, form: CallFormat, tool: Tool, index: int, enforced: bool) -> str:
        schema: dict[str, Any] = {"type": "object"}
        if enforced:
            # A function that lists its parameters takes no others.
            closed = (
                {"additionalProperties": False}
                if tool.parameters.keys() & {"properties"} or not tool.parameters
                else {}
            )
            schema = schema | closed | tool.parameters
        self.parts[f"arguments_{index}"] = checked(f"tools ({tool.name})", json_part(schema))
        before, after = form.around_arguments(tool.name)
        return f"{self.spelled(before)} @arguments_{index} {self.spelled(after)}"
