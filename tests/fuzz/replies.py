"""Thinking and calls in replies, in every format. No cut changes the result, and no text is lost.

An input's first byte chooses the reply's spec, and its second seeds the cuts. In the rest, a byte
over 127 stands for one of `_PHRASES`, so that one mutation moves a whole marker.
"""

import itertools
import json
import random
import re
from unittest import mock

from elinvar.text.chat import reader, reply
from elinvar.text.chat.formats import CALL_FORMATS, CHANNEL_FORMATS, THINKING_FORMATS, MistralArgs, Prompted
from elinvar.text.chat.formats.json_calls import JsonCallFormat
from elinvar.text.chat.reply import ReplyParser, ReplySpec
from elinvar.text.chat.tools import Tool

WORDS = [b'\\"', b"\\\\", b"\\u0066", b"\n\n"]
_TOOLS = {name: Tool(name, None, {}, False) for name in "fg"}
_SPECS = [
    ReplySpec(thinking=thinking, thinking_has_begun=has_begun, calls=calls, tools=_TOOLS, is_structured=bound)
    for thinking, has_begun in [(None, False), *itertools.product(THINKING_FORMATS, (False, True))]
    for calls in (None, Prompted(), *CALL_FORMATS)
    for bound in (False, True)
]
_SPECS += [
    ReplySpec(
        thinking=channels.thinking, calls=channels, channels=channels, tools=_TOOLS, is_structured=bound
    )
    for channels in CHANNEL_FORMATS
    for bound in (False, True)
]
_PHRASES = [
    *sorted({marker for spec in _SPECS for marker in spec.markers if len(marker) > 1}),
    *('"name"', '"arguments"', '"parameters"', '"type"', '"f"', '"g"', '{"name": "f", "arguments": '),
    *("é", "😀", "\N{NO-BREAK SPACE}", "\N{LINE SEPARATOR}", " " * 40),
]


def seeds():
    for index, spec in enumerate(_SPECS):
        text = "Hm." if not spec.thinking else f"{spec.thinking.start}\nHm.\n{spec.thinking.end}\n\n"
        if spec.calls:
            text = text.removesuffix("Hm.") + _written(spec.calls, {"a": ["}", 1], "b": "c"}) + " Done."
        for number, phrase in reversed(list(enumerate(_PHRASES))):
            text = text.replace(phrase, chr(128 + number))
        yield bytes([index, index]) + text.encode("latin-1")


def check(data):
    if len(data) < 2:
        return
    spec = _SPECS[data[0] % len(_SPECS)]
    rng = random.Random(data[1])
    text = "".join(chr(byte) if byte < 128 else _PHRASES[(byte - 128) % len(_PHRASES)] for byte in data[2:])
    with mock.patch.object(reply, "_MAX_REREAD", rng.choice([30, reply._MAX_REREAD])):
        whole = parse(spec, text)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, len(text)])))
        assert parse(spec, text, cuts) == whole
        with mock.patch.object(reader, "_CHUNK", rng.randint(1, 20)):
            assert parse(spec, text) == whole
    if spec.channels:
        return  # Headers are dropped, and no marker sets calls apart from text.
    _check_nothing_is_lost(spec, text, whole)
    if spec.calls and not spec.thinking:
        _check_real_calls_are_found(spec, text, rng)


def parse(spec, text, cuts=(), is_cut=False):
    """The kinds and texts of the pieces, with neighbours of one kind joined."""
    parser = ReplyParser(spec)
    joined = []
    for index, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(text)])):
        for piece in parser.push(text[start:stop], index == len(cuts), is_cut):
            extends = joined and joined[-1][0] == piece.kind != "call"
            joined.append((piece.kind, (joined.pop()[1] if extends else "") + piece.text))
    return joined


def _check_nothing_is_lost(spec, text, pieces):
    thinking, answer = _split_off_thinking(spec, text)
    if thinking:
        assert pieces[0] == ("thinking", thinking)
        pieces = pieces[1:]
    if all(kind != "call" for kind, _ in pieces):
        assert pieces == ([("text", answer)] if answer else [])
        return

    # Between two texts lie only calls, which begin with a marker.
    at = 0
    for index, (kind, found) in enumerate(pieces):
        before = pieces[index - 1][0] if index else None
        if kind == "text":
            assert answer.startswith(found) if index == 0 else found in answer[at:]
            at = answer.index(found, at) + len(found)
        elif kind == "call":
            assert found in spec.tools
            if index == 0 or (index == 1 and before == "text"):
                assert answer[at:].lstrip().startswith((spec.calls.marker, *spec.calls.openings(spec.tools)))
        else:
            assert (kind, before) == ("arguments", "call")
            is_verbatim = isinstance(spec.calls, JsonCallFormat | MistralArgs) and "(" not in answer
            assert found == "{}" or found in answer[at:] or not is_verbatim
    if pieces[-1][0] == "text":
        assert answer.endswith(pieces[-1][1])


def _split_off_thinking(spec, text):
    if not spec.thinking:
        return "", text
    if not spec.thinking_has_begun:
        if not text.lstrip().startswith(spec.thinking.start):
            return "", text
        text = text.lstrip().removeprefix(spec.thinking.start)
    thinking, end, answer = text.lstrip().partition(spec.thinking.end)
    return thinking.rstrip() if end else thinking, re.sub(r"\A\n\n?", "", answer)


def _check_real_calls_are_found(spec, text, rng):
    """Whatever the text is, it is safe inside arguments, and without markers around the calls."""
    is_json = isinstance(spec.calls, JsonCallFormat | MistralArgs)
    # Gemma's quote and the closing tags have no escape.
    arguments = {"a": [text if is_json else re.sub(r'<\|"\|>|</parameter>|</arg_value>', "?", text)]}
    prose = "A" + text.replace(spec.calls.marker, "?") + "Z"
    expected = [
        ("call", "f"),
        ("arguments", json.dumps(arguments, ensure_ascii=False)),
        ("call", "g"),
        ("arguments", "{}"),
    ]
    written = _written(spec.calls, arguments) + prose
    expected.append(("text", prose))
    if not spec.is_structured and not spec.calls.marker_is_optional:
        written = prose + "\n" + written
        expected.insert(0, ("text", prose))
    assert parse(spec, written, sorted(rng.choices(range(len(written)), k=5))) == expected


def _written(calls, arguments):
    """A call to f with the arguments and one to g without, as a model writes them."""
    return calls.write_calls([{"name": "f", "arguments": arguments}, {"name": "g", "arguments": {}}])
