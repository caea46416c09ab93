"""What the names of a table's columns, or of a JSON row's keys, stand for."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from elinvar.errors import RequestError
from elinvar.sampling.params import FORMATS
from elinvar.server.protocols.openai.bodies import ChatBody, CompletionBody
from elinvar.server.serializing import Json
from elinvar.tools.batch.options import InputOptions

_MAX_LISTED = 12


@lru_cache(maxsize=1024)
def simplified(name: str) -> str:
    """The same for Max Tokens, maxTokens and max_tokens."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


_SINGULARS = ("prompt", "question", "query", "instruction", "input", "text", "message")
_COMPOUNDS = ("userprompt", "usermessage", "userinput", "prompttext", "inputtext", "questiontext")
PLURALS = ("prompts", "questions", "queries", "instructions", "inputs", "texts")
PROMPT_NAMES = frozenset((*_SINGULARS, *_COMPOUNDS, *PLURALS))
SYSTEM_NAMES = ("system", "systemprompt", "systemmessage")
_ID_NAMES = ("customid", "id")
_REQUEST_FIELDS = {
    *(name for body in (ChatBody, CompletionBody) for name in (*body.model_fields, *body.UNSUPPORTED)),
    *FORMATS,
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
} - {"prompt", "model", "stream", "stream_options"}
_FIELDS = {simplified(name): name for name in _REQUEST_FIELDS} | {
    **dict.fromkeys(SYSTEM_NAMES, "system"),
    "maxnewtokens": "max_tokens",
}


@dataclass(frozen=True)
class Columns:
    """Names as the file spells them."""

    prompt: tuple[str, ...]
    """Empty if the row has `messages` instead."""
    fields: dict[str, str]
    """By name: the request field that it stands for."""
    unused: tuple[str, ...]

    def rename(self, values: Json) -> Json:
        """A row's prompt and settings, under their proper names."""
        renamed = {field: values[name] for name, field in self.fields.items() if name in values}
        parts = [values[name] for name in self.prompt if values.get(name) is not None]
        if len(parts) == 1:
            renamed["prompt"] = parts[0]
        elif parts:
            if not all(isinstance(part, str) for part in parts):
                raise RequestError("prompt", f"can be joined from {listed(self.prompt)} only if all are text")
            renamed["prompt"] = "\n\n".join(part for part in parts if part)
        return renamed


def find_columns(names: Sequence[str], options: InputOptions) -> Columns:
    """Raises `RequestError` unless it is clear where the prompt is."""
    prompt = _prompt_names(names, options)
    taken = {*prompt, id_name(names, options)}
    by_field: dict[str, str] = {}
    for name in names:
        field = _FIELDS.get(simplified(name))
        if field == "messages" and prompt:
            continue
        if field and name not in taken and (field not in by_field or name == field):
            by_field[field] = name
    taken.update(by_field.values())
    unused = tuple(name for name in names if name and name not in taken)
    return Columns(prompt, {name: field for field, name in by_field.items()}, unused)


def id_name(names: Sequence[str], options: InputOptions) -> str | None:
    wanted = [options.id_column] if options.id_column else ["custom_id", "id"]
    return next((name for each in wanted if (name := _find(each, names)) is not None), None)


def names_a_prompt(name: str, options: InputOptions) -> bool:
    if options.prompt_column:
        return simplified(name) in map(simplified, options.prompt_column)
    return simplified(name) in PROMPT_NAMES or simplified(name) == "messages"


def is_known(name: str) -> bool:
    return simplified(name) in PROMPT_NAMES or simplified(name) in _FIELDS or simplified(name) in _ID_NAMES


def listed(names: Iterable[str]) -> str:
    """A file's own words, for a message."""
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names]
    return ", ".join(shown[:_MAX_LISTED]) + (" and more" if len(shown) > _MAX_LISTED else "")


def _prompt_names(names: Sequence[str], options: InputOptions) -> tuple[str, ...]:
    if options.prompt_column:
        found = []
        for wanted in options.prompt_column:
            if (name := _find(wanted, names)) is None:
                raise RequestError("--prompt-column", f"{wanted!r} is not among {listed(names)}")
            found.append(name)
        return tuple(found)
    if "messages" in names:
        return ()
    if (name := _find("prompt", names)) is not None:
        return (name,)
    found = [name for name in names if simplified(name) in PROMPT_NAMES]
    if len(found) > 1:
        raise RequestError(
            "row", f"could have its prompt in any of {listed(found)}; choose with --prompt-column"
        )
    if not found and _find("messages", names) is None:
        among = f" among {listed(names)}" if names else ""
        raise RequestError("row", f"has no prompt, messages or body{among}; name one with --prompt-column")
    return tuple(found)


def _find(wanted: str, names: Sequence[str]) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if simplified(name) == simplified(wanted)), None)
