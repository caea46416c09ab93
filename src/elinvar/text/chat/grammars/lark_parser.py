"""Reads a custom tool's grammar in Lark."""

import json
import re
from dataclasses import dataclass

from elinvar.text.chat.grammars.patterns import whole_language
from elinvar.text.chat.grammars.regular import (
    Character,
    LanguageError,
    Regular,
    Text,
    both,
    either,
    repeat,
    row,
    without,
)

_TOKEN = re.compile(
    r"""(?P<blank>[ \t]+|(\#|//)[^\n]*)
      | "(\\.|[^"\\])*"i? | /(\\.|[^/\\])+/[imslux]*
      | %?[A-Za-z_](\w|-(?!>))* | [0-9]+ | -> | \.\. | \r?\n | .""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_FLOAT = r"([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "_EXP": "[eE][+-]?[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}
"""The terminals of Lark's `common`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Name(Regular):
    """A reference to a rule or a terminal."""

    name: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Token(Regular):
    """A string or a regular expression."""

    language: Regular


class LarkParser:
    """Reads a grammar that llguidance has found valid. Most of its extensions to Lark are refused."""

    def __init__(self, source: str) -> None:
        self.definitions: dict[str, Regular] = {}
        self.ignored: list[Regular] = []
        self._ahead = ["", "\n"]
        for found in reversed(list(_TOKEN.finditer(source))):
            token = found[0].removeprefix("\r")
            if not found["blank"] and not (token == "\n" and self._ahead[-1] in ("\n", "|")):
                self._ahead.append(token)
        self._take("\n")
        while self._ahead[-1]:
            self._statement()
            self._expect("\n")

    def _statement(self) -> None:
        if self._take("%ignore"):
            self.ignored.append(self._choices())
        elif self._take("%import"):
            self._import()
        else:
            while self._take("?") or self._take("!"):  # They shape Lark's trees, not its texts.
                pass
            name = self._name()
            self._expect(":")
            self.definitions[name] = self._choices()

    def _import(self) -> None:
        self._expect("common")
        if self._take("."):
            name = self._name()
            aliases = {self._name() if self._take("->") else name: name}
        else:
            self._expect("(")
            aliases = {}
            while not self._take(")"):
                name = self._name()
                aliases[name] = name
                self._take(",")
        for alias, name in aliases.items():
            if name not in _COMMON:
                raise LanguageError(f"imports {name}, which is not supported")
            self.definitions[alias] = Token(language=whole_language(_COMMON[name]))

    def _choices(self) -> Regular:
        choices: list[Regular] = []
        while not choices or self._take("|"):
            rows = [self._row()]
            while self._take("&"):
                rows.append(self._row())
            choices.append(both(*rows))
            if self._take("->"):
                self._name()
        return either(*choices)

    def _row(self) -> Regular:
        parts = []
        while self._ahead[-1] not in ("\n", "|", "&", ")", "]", "->"):
            parts.append(self._repeated(self._atom()))
        return row(*parts)

    def _repeated(self, atom: Regular) -> Regular:
        for sign, counts in {"?": (0, 1), "*": (0, None), "+": (1, None)}.items():
            if self._take(sign):
                return repeat(atom, *counts)
        if self._ahead[-1] == "~" and self._ahead[-2].isdigit():
            self._take("~")
            fewest = self._count() or 0
            return repeat(atom, fewest, self._count() if self._take("..") else fewest)
        if self._take("{"):
            fewest = self._count() or 0
            most = self._count() if self._take(",") else fewest
            self._expect("}")
            return repeat(atom, fewest, most)
        return atom

    def _atom(self) -> Regular:
        if self._take("~"):
            return without(self._atom())
        for opening, closing in ("()", "[]"):
            if self._take(opening):
                inner = self._choices()
                self._expect(closing)
                return inner if opening == "(" else repeat(inner, 0, 1)
        if self._ahead[-1].startswith("/"):
            pattern, _, flags = self._ahead.pop()[1:].rpartition("/")
            return Token(language=whole_language(pattern, flags))
        if not self._ahead[-1].startswith('"'):
            return Name(name=self._name())
        ignores_case = self._ahead[-1].endswith("i")
        text = self._string()
        if self._take(".."):
            return Token(language=Character(choices=rf"[\x{{{ord(text):X}}}-\x{{{ord(self._string()):X}}}]"))
        return Token(language=whole_language(re.escape(text), "i") if ignores_case else Text(text=text))

    def _string(self) -> str:
        source = self._ahead.pop().removesuffix("i")
        return str(json.loads(re.sub(r"\\(.)", lambda found: found[0].replace("\\x", "\\u00"), source)))

    def _count(self) -> int | None:
        return int(self._ahead.pop()) if self._ahead[-1].isdigit() else None

    def _name(self) -> str:
        if not _NAME.fullmatch(self._ahead[-1]):
            raise self._refusal()
        return self._ahead.pop()

    def _take(self, token: str) -> bool:
        is_next = self._ahead[-1] == token
        if is_next:
            self._ahead.pop()
        return is_next

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._refusal()

    def _refusal(self) -> LanguageError:
        line = "".join(reversed(self._ahead[-8:])).partition("\n")[0]
        return LanguageError(f"has {line[:40]!r}, which is not plain Lark")
