"""Writes the parts of a reply's grammar, in llguidance's dialect of Lark."""

import json

from elinvar.text.chat.tools import Schema
from elinvar.text.tokenizer import Tokenizer

TERMINALS = ("TEXT: /(?s:.*)/", r"GAP: /\n{1,2}/")
"""Every expression may use these."""


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text, ensure_ascii=False)


class LarkWriter:
    """Its methods return expressions, and collect the rules and schemas that those refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self.schemas: dict[str, tuple[str, Schema]] = {}
        """By the name of its sub-grammar: each JSON schema, after the name of its tool."""
        self._tokenizer = tokenizer

    def is_control(self, text: str) -> bool:
        return self._tokenizer.control_id(text) is not None

    def spell(self, *texts: str) -> str:
        """The texts in a row. One that is a control token must be that token."""
        return " ".join(
            f"<[{self._tokenizer.control_id(text)}]>" if self.is_control(text) else literal(text)
            for text in texts
        )

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker, as its own token or in pieces: the parser cannot tell."""
        name = f"until_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: TEXT {literal(marker)}")
        return f"({name} | TEXT {self.spell(marker)})" if self.is_control(marker) else name

    def json_value(self, tool_name: str, schema: Schema) -> str:
        """JSON that fits `schema`. If that cannot be enforced, the error names the tool."""
        name = f"arguments_{len(self.schemas)}"
        self.schemas[name] = (tool_name, schema)
        return f"@{name}"
