"""The input of `batch`. Any bytes give rows or a `SetupError`, and valid JSON gives its own values."""

import gzip
import io
import json
import re
from unittest import mock

from elinvar.errors import SetupError
from elinvar.tools.batch import rows

WORDS = [b'"prompt"', b'\\"', b"\\\\", b"\\ud800", b"\r\n", b"[[", b"]]", b"},", b"1e999", b"\xef\xbb\xbf"]
_VALUES = [
    {"id": 1, "prompt": 'a "quote", a ] and a \\'},
    {"messages": [{"role": "user", "content": "naïve 日本語\n"}], "stop": ["}", "["]},
    "a plain prompt",
]
_SEPARATORS = re.compile(r"[\s\ufeff\[\],]")


def seeds():
    texts = [
        "\n".join(json.dumps(value, ensure_ascii=False) for value in _VALUES),
        json.dumps(_VALUES),
        json.dumps(_VALUES, indent=1, ensure_ascii=False),
    ]
    plain = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    return [*plain, *(gzip.compress(text.encode(), mtime=0) for text in texts)]


def check(data):
    try:
        found = _read(data)
    except SetupError:
        return
    lines = [row.line for row in found]
    assert lines == sorted(lines) and min(lines, default=1) >= 1
    canonical = [row.canonical() for row in found]
    with mock.patch.object(rows, "_CHUNK", 1 + len(data) % 13):
        assert _read(data) == found
    if data.startswith(b"\x1f\x8b"):
        return
    assert _read(gzip.compress(data, 1)) == found

    text = data.decode(json.detect_encoding(data[:4]), "elinvar.mark")
    assert _SEPARATORS.sub("", "".join(row.text for row in found)) == _SEPARATORS.sub("", text)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return
    if isinstance(values, list) and text.count("[") + text.count("{") < 500:
        assert canonical == [json.dumps(value, sort_keys=True).encode() for value in values]


def _read(data):
    return list(rows.read_rows(io.BytesIO(data)))
