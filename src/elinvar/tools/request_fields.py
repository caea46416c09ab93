"""Sampling settings, under the names that a request to the OpenAI routes has for them."""

from typing import Any

_WIRE_NAMES = {
    "json_schema": "guided_json",
    "regex": "guided_regex",
    "choice": "guided_choice",
    "grammar": "guided_grammar",
}
FORMAT_FIELDS = frozenset((*_WIRE_NAMES, *_WIRE_NAMES.values(), "response_format", "structured_outputs"))
"""A request may have only one of these."""


def request_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are arguments of `SamplingParams`. Only the formats have other names."""
    return {_WIRE_NAMES.get(name, name): value for name, value in settings.items()}
