"""The reply's parser, for whole texts and for every way of cutting them."""

import random
import tracemalloc

import pytest

from elinvar.text.chat.formats import Hermes, Llama3, Mistral, MistralArgs, ThinkTags
from elinvar.text.chat.reply import ReplyParser, ReplySpec
from elinvar.text.chat.tools import Tool
from tests.fuzz.replies import parse
from tests.support.work import assert_linear

HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS = Hermes(), Llama3(), Mistral(), MistralArgs()
MAY_THINK = {"thinking": ThinkTags()}
IS_THINKING = MAY_THINK | {"thinking_has_begun": True}
TRICKY = r'{"a": "} \" </tool_call> \\", "b": [1, {"c": null}]}'
TWO_CALLS = [("call", "f"), ("arguments", TRICKY), ("call", "g"), ("arguments", "{}")]
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'


def spec(calls=HERMES, **more):
    return ReplySpec(calls=calls, tools={name: Tool(name, None, {}, False) for name in "fg"}, **more)


CASES = [
    (
        spec(),
        f"Let me see.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
        [("text", "Let me see."), *TWO_CALLS],
    ),
    (spec(), f"<tool_call>{G}</tool_call> Done. ", [*TWO_CALLS[2:], ("text", "Done. ")]),
    (
        spec(),
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
        [("call", "f"), ("arguments", '{"a": 1}')],
    ),
    (spec(), '<tool_call>{"name": "f"}', [("call", "f"), ("arguments", "{}")]),
    (
        spec(),
        '<tool_call>{"name": "f", "arguments": {"a": "cut',
        [("call", "f"), ("arguments", '{"a": "cut')],
    ),
    (spec(), f"<tool_call>{G}\n</tool_c", TWO_CALLS[2:]),
    (spec(), 'A <tool_call> tag, <tool_call>{"name": "h", "arguments": {}} and <tool_ ', None),
    (spec(is_structured=True), f'["<tool_call>{G}"]', None),
    (spec(LLAMA3), f"<|python_tag|>{F}; {G}".replace("arguments", "parameters"), TWO_CALLS),
    (spec(LLAMA3), '{"name": "f", "age": 3}', None),
    (spec(LLAMA3), f"See {G}", None),
    (spec(MISTRAL), f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', TWO_CALLS),
    (spec(MISTRAL_ARGS), f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}", TWO_CALLS),
    (
        spec(None, **MAY_THINK),
        "<think>\na < b\n</think>\n\n  Yes",
        [("thinking", "a < b"), ("text", "  Yes")],
    ),
    (spec(None, **MAY_THINK), " <thin <think>", None),
    (
        spec(**IS_THINKING),
        f"Use <tool_call>.</think><tool_call>{G}",
        [("thinking", "Use <tool_call>."), *TWO_CALLS[2:]],
    ),
    (spec(**IS_THINKING), "Cut </thi", [("thinking", "Cut </thi")]),
    (spec(**IS_THINKING), "a</think>\n\n<tool_call> b", [("thinking", "a"), ("text", "<tool_call> b")]),
    (
        spec(),
        f'<tool_call>{{"name": "f\n<tool_call>{G}',
        [("text", '<tool_call>{"name": "f'), *TWO_CALLS[2:]],
    ),
    (spec(), f"<tool_call>{G[:-1]}, and more", [*TWO_CALLS[2:], ("text", "and more")]),
    (spec(), f'<tool_call>{G[:-1]}, "and" more', [*TWO_CALLS[2:], ("text", '"and" more')]),
    (spec(), f'<tool_call>{G[:-1]}, "i', TWO_CALLS[2:]),
    (
        spec(MISTRAL_ARGS),
        "[TOOL_CALLS]f [or rather] [TOOL_CALLS]g[ARGS]{}",
        [("text", "[TOOL_CALLS]f [or rather]"), *TWO_CALLS[2:]],
    ),
]


@pytest.mark.parametrize(("spec", "text", "expected"), CASES)
def test_every_split_gives_the_same_parse(spec, text, expected):
    for cuts in [(), range(len(text) + 1), *([cut] for cut in range(len(text) + 1))]:
        assert parse(spec, text, cuts) == (expected or [("text", text)])


def test_damaged_replies_parse_alike_however_they_are_cut_and_lose_no_text():
    rng = random.Random(0)
    for _ in range(3000):
        spec, text, _ = rng.choice(CASES)
        other = rng.choice(CASES)[1]
        text = text[: rng.randint(0, len(text))] + other[rng.randint(0, len(other)) :]
        whole = parse(spec, text)
        assert parse(spec, text, sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 60)))) == whole
        if {kind for kind, _ in whole} == {"text"} and not spec.thinking:
            assert whole == [("text", text)]


@pytest.mark.parametrize(
    ("spec", "text", "expected"),
    [
        (spec(), 'See.\n<tool_call>\n{"name": "f', [("text", "See.")]),
        (spec(), "See.\n<tool_", [("text", "See.")]),
        (spec(), "a <tool_call> b ", None),
        (spec(MISTRAL), f'[TOOL_CALLS][{G}, {{"na', TWO_CALLS[2:]),
        (spec(None, **MAY_THINK), "<t", None),
        (spec(**IS_THINKING), "Cut </thi", [("thinking", "Cut </thi")]),
    ],
)
def test_a_reply_that_is_cut_keeps_its_text_and_loses_an_unfinished_call(spec, text, expected):
    for cuts in [(), range(len(text) + 1)]:
        assert parse(spec, text, cuts, is_cut=True) == (expected or [("text", text)])


def test_arguments_are_given_up_as_they_arrive():
    pieces = ReplyParser(spec()).push('<tool_call>{"name": "f", "arguments": {"a', False)
    assert [piece.text for piece in pieces] == ["f", '{"a']


LONG = {
    "whitespace": (spec(), lambda count: "a" + " \n" * count + "b"),
    "thinking": (spec(**IS_THINKING), lambda count: "a " * count + " " * count),
    "whitespace in a call": (spec(), lambda count: "<tool_call>{" + " " * count + G[1:] + " " * count),
    "false markers": (spec(), lambda count: "a <tool_call> " * (count // 5)),
    "nested markers": (spec(), lambda count: '<tool_call>{"a": [' * (count // 5)),
    "names without arguments": (spec(MISTRAL_ARGS), lambda count: "[TOOL_CALLS]f " * (count // 5)),
    "deep arguments": (spec(), lambda count: "<tool_call>" + F.replace("1", "[" * count + "]" * count)),
    "early arguments": (spec(), lambda count: f'<tool_call>{{"arguments": {[0] * count}, "name": "f"}}'),
    "many calls": (spec(MISTRAL), lambda count: f"[TOOL_CALLS][{', '.join([G] * (count // 20))}]"),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 1 << 20], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", LONG)
def test_work_is_linear(name, step, monkeypatch):
    monkeypatch.setattr("elinvar.text.chat.reply._MAX_REREAD", 200)
    monkeypatch.setattr("elinvar.text.chat.reader._CHUNK", 64)
    spec, write = LONG[name]

    def prepare(count):
        text = write(count)

        def push_all():
            parser = ReplyParser(spec)
            for start in range(0, len(text), step):
                parser.push(text[start : start + step], start + step >= len(text))

        return push_all

    assert_linear(prepare, 150)


@pytest.mark.parametrize(
    ("spec", "start", "repeated"),
    [
        (spec(None), "", "word " * 20),
        (spec(), "", "a word, <tool_call> " * 5),
        (spec(**IS_THINKING), "", "word " * 20),
        (spec(), '<tool_call>{"name": "f", "arguments": ["', "word " * 20),
        (spec(), "", f"<tool_call>{F}</tool_call>"),
        (spec(), "", '<tool_call>{"arguments": {"a": "some words"}, "name": "f"}</tool_call>'),
    ],
)
def test_a_stream_forgets_what_it_has_passed_on(spec, start, repeated):
    parser = ReplyParser(spec)
    parser.push(start, False)
    tracemalloc.start()
    for number in range(300):
        assert parser.push(repeated.replace("word", f"{number:4}"), False)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 8000
