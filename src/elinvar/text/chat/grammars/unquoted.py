"""Terminals for the formats of calls whose strings and keys have no escapes."""

import json
from collections.abc import Sequence

from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.closers import without_closer
from elinvar.text.chat.grammars.patterns import whole_language
from elinvar.text.chat.grammars.regular import (
    ANY_TEXT,
    LanguageError,
    Regular,
    any_of,
    both,
    has_intersection,
    probe,
    without,
)
from elinvar.text.chat.grammars.string_formats import common_form
from elinvar.text.chat.lark import literal, one_of

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Many templates print values as Python does, so their models may too."""

_INTEGER = r"-?(0|[1-9][0-9]{0,99})"
_NUMBER = _INTEGER + r"(\.[0-9]{1,99})?([eE][+-]?[0-9]{1,2})?"


def scalar_pattern(branch: Branch) -> str | None:
    """For a null, a boolean or a number. None if it has bounds, and so is written as in JSON."""
    if branch.kind == "number" and branch.is_free:
        return f"/{_INTEGER if branch.is_integer else _NUMBER}/"
    if branch.values is None or branch.low or branch.high or branch.step:
        return None
    texts = [json.dumps(value) for value in branch.values]
    texts += [word for word, text in PYTHON_CONSTANTS.items() if text in texts]
    return one_of(list(map(literal, texts)))


def string_language(branch: Branch) -> Regular:
    if branch.values:
        return any_of(branch.values)
    common = both(branch.language, *map(common_form, branch.formats))
    return branch.language if branch.formats and is_empty(common, branch) else common


def may_end_unseen(branch: Branch) -> bool:
    """Whether one of a string's constraints may let it go on where another does not."""
    if branch.values or not branch.languages:
        return False
    has_limit = branch.most is not None or bool(branch.excluded)
    return has_limit or has_intersection(both(*branch.languages))


def text_before(closer: str, branch: Branch) -> Regular | None:
    """The texts of a string that lack the closer, if there are any."""
    try:
        language = without_closer(string_language(branch), closer)
    except LanguageError as error:
        raise branch.error(str(error), "pattern") from None
    return language if branch.is_free or not is_empty(language, branch) else None


def is_empty(language: Regular, branch: Branch) -> bool:
    try:
        return probe(language).is_empty
    except LanguageError as error:
        raise branch.error(str(error), "pattern") from None


def bare_keys(keys: Regular, taken: Sequence[str]) -> Regular | None:
    """The keys that no schema names and that need no quotes, if there are any."""
    language = both(whole_language("[A-Za-z0-9_][A-Za-z0-9_.-]*"), keys, without(any_of(taken)))
    return language if keys is ANY_TEXT or not probe(language).is_empty else None
