"""The value of --json-schema, which is a schema or the path of a file that holds one."""

import json
from pathlib import Path

from elinvar.checkpoint.folder import decode_text
from elinvar.errors import SetupError

_CONSTRAINTS = frozenset(
    ("type", "properties", "items", "prefixItems", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
)


def read_schema(given: str) -> str:
    """The schema as JSON text. A file's layout does not show in it."""
    if given.lstrip().startswith("{") or given.strip() == "true":
        return given
    path = Path(given).expanduser()
    try:
        text = decode_text(path, path.read_bytes())
    except OSError as error:
        raise SetupError(
            f"--json-schema {given[:200]!r} is neither a JSON object nor a readable file: {error.strerror}"
        ) from None
    if text.lstrip().startswith("```"):
        raise SetupError(f"--json-schema {path} begins with a Markdown code fence; remove both fences")
    try:
        schema = _unwrapped(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--json-schema {path} is not valid JSON: {error}") from None
    # An example of an answer would pass for a schema that allows anything.
    if schema not in ({}, True) and not (isinstance(schema, dict) and schema.keys() & _CONSTRAINTS):
        raise SetupError(
            f'--json-schema {path} is not a JSON schema, which has "type", "properties" or the like'
        )
    return json.dumps(schema, ensure_ascii=False)


def _unwrapped(content: object) -> object:
    """The schema in a `response_format`, or in a part of one, as OpenAI's playground exports it."""
    match content:
        case {"response_format": dict(inner)} | {"type": "json_schema", "json_schema": dict(inner)}:
            return _unwrapped(inner)
        case {"schema": dict(inner), **rest} if rest.get("type", "json_schema") == "json_schema":
            return inner
    return content
