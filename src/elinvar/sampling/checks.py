"""Checks of single values, with errors that name the field and the allowed range."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from elinvar.errors import RequestError

MAX_INT32 = 2**31 - 1


def integer(field: str, value: object, low: int, high: int = MAX_INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise RequestError(field, f"must be an integer from {low} to {high}, not {_show(value)}")
    return int(value)


def number(field: str, value: Any, low: float, high: float, above_low: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (above_low and value == low):
        allowed = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
        raise RequestError(field, f"must be a number {allowed}, not {_show(value)}")
    return float(value)


def positive_number(field: str, value: Any, high: float) -> float:
    return number(field, value, 0, high, above_low=True)


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise RequestError(field, f"must be true or false, not {_show(value)}")
    return value


def text(field: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise RequestError(field, f"must be a non-empty string, not {_show(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            field, f"has a lone surrogate at character {error.start}, so it is not text"
        ) from None
    return value


def items(field: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise RequestError(field, f"must be a list, not {_show(value)}")
    return list(value)


def texts(field: str, value: object) -> tuple[str, ...]:
    """Checks one string or a list of them."""
    return tuple(text(field, item) for item in ([value] if isinstance(value, str) else items(field, value)))


def token_ids(field: str, value: object, vocab_size: int = MAX_INT32) -> list[int]:
    ids = items(field, value)
    if all(type(token) is int and 0 <= token < vocab_size for token in ids):
        return ids
    try:
        return [integer(field, token, 0, vocab_size - 1) for token in ids]
    except RequestError as error:
        raise RequestError(field, f"has a token id that {error.problem}") from None


def json_schema(field: str, value: Any) -> str:
    """Returns a schema as JSON text, which keeps its properties' order. llguidance checks the rest."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if schema is True or isinstance(schema, Mapping):
            return text(
                field, json.dumps({} if schema is True else dict(schema), ensure_ascii=False, allow_nan=False)
            )
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
    raise RequestError(field, f"must be a JSON schema, not {_show(value)}")


def _show(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return "a far larger one"
    shown = repr(value)
    return shown if len(shown) <= 40 else shown[:37] + "..."
