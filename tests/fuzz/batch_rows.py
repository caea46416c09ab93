"""The input of `batch`. Any bytes give rows or a `SetupError`, and a valid array gives its own values."""

import gzip
import io
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

from elinvar.errors import RequestError, SetupError
from elinvar.tools.batch.bodies import RowDefaults, request_body
from elinvar.tools.batch.options import InputOptions
from elinvar.tools.batch.reading import json_pieces
from elinvar.tools.batch.reading.source import Source

WORDS = [b'"prompt"', b'\\"', b"\\\\", b"\\ud800", b"\r\n", b"[[", b"]]", b"},", b"1e999", b"\xef\xbb\xbf"]
WORDS += [b"NaN", b'""', b";", b"\t", b"sep=", b'"system"', b'"body"', b"messages"]
_VALUES = [
    {"id": 1, "prompt": 'a "quote", a ] and a \\'},
    {"messages": [{"role": "user", "content": "naïve 日本語\n"}], "stop": ["}", "["]},
    "a plain prompt",
]
_TABLE = 'Title,,,\n\nid,Question,top_p,stop\n1,"a, ""b""\nc",0.5,"[""x""]"\n2,naïve,,\n'


def seeds():
    texts = [
        "\n".join(json.dumps(value, ensure_ascii=False) for value in _VALUES),
        json.dumps(_VALUES),
        json.dumps(_VALUES, indent=1, ensure_ascii=False),
        json.dumps({"top_k": 3, "prompts": _VALUES}, indent=1),
        _TABLE,
        "One line, of text.\nAnother\n",
    ]
    plain = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    return [*plain, *(gzip.compress(text.encode(), mtime=0) for text in texts)]


def read(file, name="input", **options):
    return list(Source(file, Path(name), InputOptions(**options)).rows())


def check(data):
    try:
        found = read(io.BytesIO(data))
    except SetupError:
        return
    lines = [row.line for row in found]
    assert lines == sorted(lines) and min(lines, default=1) >= 1
    for row in found:
        json.dumps(row.custom_id, ensure_ascii=False).encode()
        with suppress(RequestError):
            request_body(row.fields, 0, RowDefaults(0, {}), 8)
    canonical = [row.canonical for row in found]
    with mock.patch.object(json_pieces, "_CHUNK", 1 + len(data) % 13):
        assert _summary(data) == (lines, canonical)
    if data.startswith(b"\x1f\x8b"):
        return
    assert _summary(gzip.compress(data, 1)) == (lines, canonical)

    text = data.decode(json.detect_encoding(data[:4]), "elinvar.mark")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return
    if isinstance(values, list) and text.count("[") + text.count("{") < 500:
        expected = [json.dumps(value, sort_keys=True).encode() for value in values]
        assert [row.canonical for row in read(io.BytesIO(data), "input.json")] == expected


def _summary(data):
    found = read(io.BytesIO(data))
    return [row.line for row in found], [row.canonical for row in found]
