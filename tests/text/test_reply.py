"""The reply's parser, for whole texts and for every way of cutting them."""

import itertools
import random

import pytest

from elinvar.text.chat.reply import ReplyForm, ReplyParser
from elinvar.text.chat.tools import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS

TRICKY = r'{"a": "} \" </tool_call> \\", "b": [1, {"c": null}]}'
TWO_CALLS = [("call", "f"), ("arguments", TRICKY), ("call", "g"), ("arguments", "{}")]
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'


def form(calls=HERMES, **more):
    return ReplyForm(calls=calls, names={"f", "g"}, **more)


CASES = [
    (
        form(),
        f"Let me see.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
        [("text", "Let me see."), *TWO_CALLS],
    ),
    (form(), f"<tool_call>{G}</tool_call> Done. ", [*TWO_CALLS[2:], ("text", "Done. ")]),
    (
        form(),
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
        [("call", "f"), ("arguments", '{"a": 1}')],
    ),
    (form(), '<tool_call>{"name": "f"}', [("call", "f"), ("arguments", "{}")]),
    (
        form(),
        '<tool_call>{"name": "f", "arguments": {"a": "cut',
        [("call", "f"), ("arguments", '{"a": "cut')],
    ),
    (form(), f"<tool_call>{G}\n</tool_c", TWO_CALLS[2:]),
    (form(), 'A <tool_call> tag, <tool_call>{"name": "h", "arguments": {}} and <tool_ ', None),
    (form(has_format=True), f'["<tool_call>{G}"]', None),
    (form(LLAMA3), f"<|python_tag|>{F}; {G}".replace("arguments", "parameters"), TWO_CALLS),
    (form(LLAMA3), '{"name": "f", "age": 3}', None),
    (form(LLAMA3), f"See {G}", None),
    (form(MISTRAL), f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', TWO_CALLS),
    (form(MISTRAL_ARGS), f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}", TWO_CALLS),
    (
        form(None, thinking="may begin"),
        "<think>\na < b\n</think>\n\n  Yes",
        [("thinking", "a < b"), ("text", "  Yes")],
    ),
    (form(None, thinking="may begin"), " <thin <think>", None),
    (
        form(thinking="has begun"),
        f"Use <tool_call>.</think><tool_call>{G}",
        [("thinking", "Use <tool_call>."), *TWO_CALLS[2:]],
    ),
    (form(thinking="has begun"), "Cut </thi", [("thinking", "Cut </thi")]),
]


def parse(form, text, cuts=()):
    parser, edges, joined = ReplyParser(form), [0, *cuts, len(text)], []
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        for piece in parser.push(text[start:stop], index == len(cuts)):
            extends = joined and joined[-1][0] == piece.kind != "call"
            joined.append((piece.kind, (joined.pop()[1] if extends else "") + piece.text))
    return joined


@pytest.mark.parametrize(("form", "text", "expected"), CASES)
def test_every_split_gives_the_same_parse(form, text, expected):
    for cuts in [(), range(len(text) + 1), *([cut] for cut in range(len(text) + 1))]:
        assert parse(form, text, cuts) == (expected or [("text", text)])


def test_damaged_replies_parse_alike_however_they_are_cut_and_lose_no_text():
    rng = random.Random(0)
    for _ in range(3000):
        form, text, _ = rng.choice(CASES)
        other = rng.choice(CASES)[1]
        text = text[: rng.randint(0, len(text))] + other[rng.randint(0, len(other)) :]
        whole = parse(form, text)
        assert parse(form, text, sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 60)))) == whole
        if {kind for kind, _ in whole} == {"text"} and not form.thinking:
            assert whole == [("text", text)]


def test_arguments_are_given_up_as_they_arrive():
    pieces = ReplyParser(form()).push('<tool_call>{"name": "f", "arguments": {"a', False)
    assert [piece.text for piece in pieces] == ["f", '{"a']
