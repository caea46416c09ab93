"""Each family's format against its real template: what that writes is parsed back, and fits the grammar."""

import json
import os
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from benchmarks.schemas import validator_of
from elinvar import RequestError, SamplingParams
from elinvar.checkpoint.locate import locate
from elinvar.frontend.chat_request import Chat
from elinvar.frontend.guard import Guard
from elinvar.frontend.inputs import InputProcessor
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.text.chat.tools import read_tools
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.tokenizer import Tokenizer
from tests.fuzz.replies import parse
from tests.support.random_schemas import random_schema
from tests.support.real_templates import FAMILIES, token_id, write_family_model


def closed(properties, **more):
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


# The keys are sorted, as Gemma's template has them.
ARGUMENTS = {
    "a_text": ' it\'s "1" < 2,\n\\n é} ',
    "count": 3,
    "digits": "42",
    "flag": True,
    "maybe": None,
    "ratio": -0.5,
    "stops": [{"at": "Bern", "wait": 2}, {"at": "Oslo"}],
    "when": "2024-02-29",
}
PARAMETERS = closed(
    {
        "a_text": {"type": "string"},
        "absent": {"type": "string"},
        "count": {"type": "integer", "minimum": 1},
        "digits": {"type": "string", "pattern": "^[0-9]+$"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "ratio": {"type": "number"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "when": {"type": "string", "format": "date"},
    },
    required=["count"],
    **{"$defs": {"stop": closed({"at": {"enum": ["Bern", "Oslo"]}, "wait": {"type": "integer"}})}},
)
TOOLS = [
    {"name": "plan", "description": "Plans", "parameters": PARAMETERS, "strict": True},
    {"name": "plan_nothing", "description": "Rests", "strict": True},
]
CALLS = [("plan", ARGUMENTS), ("plan_nothing", {})]
QUESTION = {"role": "user", "content": "Go"}
THINKS = {"enable_thinking": True}
ONE_CALL = ("gptoss", "llama3_2")
NO_THINKING = ("qwen3_coder", "lfm2", "ibm-granite-granite-4.0", "phi4_mini", "llama3_2")
ONE_OF_EACH = ["qwen3_5_think", "gemma4_v10", "lfm2_2_5_v4", "glm4_7", "muse_glimmer"]
"""The formats whose arguments are not JSON."""
EVERY_FORMAT = [
    *ONE_OF_EACH,
    "qwen3",
    "gptoss",
    "phi4_mini",
    "llama3_2",
    "mistralai-Ministral-3-14B-Reasoning-2512",
]


class Model:
    def __init__(self, name, path):
        self.name = name
        folder = locate(str(write_family_model(path, name)))
        self.tokenizer = Tokenizer(folder)
        size = self.tokenizer.size
        info = EngineInfo(
            fingerprint="", vocab_size=size, max_model_len=1 << 16, kv_cache_tokens=0, description=""
        )
        self.processor = InputProcessor(folder, self.tokenizer, EngineOptions(), info)
        self.template = self.processor.templates.choose(has_tools=True)
        self.vocabulary = LLTokenizer(self.tokenizer.to_json(False), size, sorted(self.tokenizer.end_ids))

    def ask(self, tools=TOOLS, choice="auto", messages=(QUESTION,), params=None, **more):
        chat = Chat(messages, read_tools(tools, choice, None), **{"template_kwargs": THINKS} | more)
        return self.processor.chat(chat, params or SamplingParams())

    def written(self, message):
        """The tokens of a reply, as the template writes it, up to the one that ends the turn."""
        use = read_tools(TOOLS, "auto", None)
        prompt = self.processor.render(Chat([QUESTION], use, THINKS))
        whole = self.processor.render(Chat([QUESTION, message], use, THINKS, add_generation_prompt=False))
        ids = self.tokenizer.encode(whole[len(os.path.commonprefix([prompt, whole])) :], False)  # noqa: RUF071
        ends = {*self.tokenizer.end_ids, *self.ask().request.turn_end_ids}
        return ids[: next((at for at, token in enumerate(ids) if token in ends), None)]

    def shown(self, chat, ids):
        return "".join(map(Detokenizer(self.tokenizer, True, shown=chat.request.shown_ids).push, ids))

    def accepts(self, chat, ids):
        matcher = LLMatcher(self.vocabulary, chat.request.grammar.source, log_level=0)
        return matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # These grammars harm no process, and a sandbox for each would take most of the time.
        patch.setattr(Guard, "run", lambda guard, field, function, *arguments: function(*arguments))
        yield cache(lambda name: Model(name, tmp_path_factory.mktemp("model")))


def decoded(pieces):
    return [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in pieces]


def reply_with_calls(name):
    calls = CALLS[:1] if name in ONE_CALL else CALLS
    functions = [{"name": tool, "arguments": json.dumps(arguments)} for tool, arguments in calls]
    message = {"role": "assistant", "tool_calls": [{"id": "1", "function": each} for each in functions]}
    expected = [piece for tool, arguments in calls for piece in (("call", tool), ("arguments", arguments))]
    if name in NO_THINKING:
        return message, expected
    return message | {"reasoning_content": "Hm, <b>."}, [("thinking", "Hm, <b>."), *expected]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_that_the_template_writes_are_parsed_back_and_fit_the_grammar(load, name):
    model = load(name)
    assert type(model.template.call_format).__name__ == FAMILIES[name].call_format
    message, expected = reply_with_calls(name)
    ids = model.written(message)
    chat = model.ask()
    text = model.shown(chat, ids)
    whole = parse(chat.reply_spec, text)
    assert decoded(whole) == expected
    rng = random.Random(0)
    for cuts in [range(len(text)), *(sorted(rng.sample(range(len(text)), 8)) for _ in range(10))]:
        assert parse(chat.reply_spec, text, cuts) == whole
    assert model.accepts(chat, ids)
    if name != "qwen3_coder":  # It writes a newline before its first call, which a forced call leaves out.
        assert model.accepts(model.ask(choice="required"), ids)
    three = model.tokenizer.encode("3", False)[0]
    assert not model.accepts(chat, [model.tokenizer.encode("0", False)[0] if t == three else t for t in ids])


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_that_the_template_writes_is_parsed_back_and_fits_its_format(load, name):
    model = load(name)
    thinking = {} if name in (*NO_THINKING, "gemma4_v3") else {"reasoning_content": "Hm."}
    ids = model.written({"role": "assistant", "content": "Yes", **thinking})
    for chat in (model.ask(), model.ask(params=SamplingParams(choice=["Yes"]))):
        assert parse(chat.reply_spec, model.shown(chat, ids)) == [("thinking", "Hm.")] * len(thinking) + [
            ("text", "Yes")
        ]
        assert model.accepts(chat, ids)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "gptoss"])
def test_a_reply_that_is_cut_off_or_damaged_parses_alike_in_any_pieces(load, name):
    model = load(name)
    chat = model.ask()
    message, expected = reply_with_calls(name)
    text = model.shown(chat, model.written(message))
    first_arguments = parse(chat.reply_spec, text)[2][1]
    rng = random.Random(0)
    for stop in range(0, len(text), 3):
        pieces = parse(chat.reply_spec, text[:stop])
        if len(pieces) == 3 and pieces[2][1].endswith("}"):  # What looks whole is whole.
            assert pieces[2][1] in first_arguments
        assert "text" not in [kind for kind, _ in pieces[2:3]]
        damaged = text[:stop] + text[rng.randrange(len(text)) :]
        assert parse(chat.reply_spec, damaged, sorted(rng.choices(range(len(damaged)), k=40))) == parse(
            chat.reply_spec, damaged
        )
    assert json.loads(first_arguments) == expected[2][1]


SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    PARAMETERS,
    closed({"a b": {"type": ["string", "integer", "null"], "minLength": 2, "maxLength": 4}, "x=y": SHORT}),
    closed({"a": {"enum": ["1", 2, None, "null", True, "it's", [1], "\\"]}}, required=["a"]),
    closed({"a": {"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 7}, closed({"b": SHORT})]}}),
    closed(
        {"a": {"type": "array", "items": {"const": "</parameter></arg_value>"}, "minItems": 1, "maxItems": 2}}
    ),
    closed({"a": {"type": "array", "prefixItems": [{"const": 1}, SHORT], "items": False}}, required=["a"]),
    closed({"a": {"type": "string", "pattern": "^a/\\d|[|]$", "maxLength": 5}}, required=["a"]),
    closed({"next": {"$ref": "#"}, "n": {"type": "number", "exclusiveMinimum": 0, "maximum": 1}}),
    {"type": "object", "additionalProperties": {"type": "boolean"}, "required": ["z"]},
    {"anyOf": [closed({"a": {"const": 1}}, required=["a"]), closed({"b": SHORT}, required=["b"])]},
    {"type": "object"},
    closed({name: {"type": "string", "format": name} for name in ("date", "email", "ipv4", "uuid")}),
]


def random_reply(model, chat, rng):
    """Tokens that the grammar allows. Those that close something are favoured, so that it ends."""
    matcher = LLMatcher(model.vocabulary, chat.request.grammar.source, log_level=0)
    closers = [model.tokenizer.encode(text, False)[0] for text in "\n\"'}]),:=<>/"]
    weights = np.ones(model.tokenizer.size)
    weights[closers] = 30
    weights[token_id(model.name, FAMILIES[model.name].tokens.split()[0]) :] = 60
    hints = ["\n</parameter>", "</atem:parameter>"]
    ids = []
    while not matcher.is_accepting():
        hint = model.tokenizer.encode(hints[rng.integers(2)], False)
        if rng.random() < 0.5 and matcher.validate_tokens(hint) == len(hint):
            more = hint
        else:
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            odds = weights * allowed[: len(weights)]
            more = [int(rng.choice(len(odds), p=odds / odds.sum()))]
        assert matcher.consume_tokens(more), matcher.get_error()
        ids += more
        if len(ids) > 600:
            return None
    return ids


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_whatever_the_grammar_allows_fits_the_schema(load, name):
    model = load(name)
    rng = np.random.default_rng(0)
    for schema in SCHEMAS:
        chat = model.ask([{"name": "f", "parameters": schema}], {"function": {"name": "f"}})
        replies = list(filter(None, (random_reply(model, chat, rng) for _ in range(3))))
        assert replies
        for ids in replies:
            text = model.shown(chat, ids)
            pieces = [piece for piece in parse(chat.reply_spec, text) if piece[0] != "thinking"]
            assert [kind for kind, _ in pieces] == ["call", "arguments"], text
            jsonschema.validate(json.loads(pieces[1][1]), schema, format_checker=jsonschema.FormatChecker())


def random_arguments(model, chat, rng):
    """The arguments of a random call, or None if it did not end."""
    if not (ids := random_reply(model, chat, rng)):
        return None
    pieces = parse(chat.reply_spec, model.shown(chat, ids))
    (arguments,) = (text for kind, text in pieces if kind == "arguments")
    return json.loads(arguments)


def ask_for(model, **tool):
    tools = [{"name": "f", **tool}]
    return model.ask(tools, {"function": {"name": "f"}}, template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize("name", ONE_OF_EACH[:3])
def test_a_random_schema_is_enforced_or_refused_if_strict_and_never_refused_if_not(load, name):
    model = load(name)
    rng = np.random.default_rng(0)
    checked = 0
    for seed in range(25):
        schema = random_schema(random.Random(f"{name}{seed}"))
        try:
            chat = ask_for(model, parameters=schema, strict=True)
        except RequestError:
            assert ask_for(model, parameters=schema).request.grammar
            continue
        if arguments := random_arguments(model, chat, rng):
            validator_of(schema).validate(arguments)
            checked += 1
    assert checked > 10


@pytest.mark.parametrize("name", ["glm4_7", "gemma4_v10"])
def test_a_control_token_can_follow_a_value_whose_end_the_lexer_does_not_see(load, name):
    parts = {
        "a": {"type": "string", "pattern": "^a(bc)?$", "maxLength": 2},
        "b": {"type": "integer", "minimum": 10, "maximum": 200, "multipleOf": 19},
    }
    chat = ask_for(load(name), parameters=closed(parts, required=["a", "b"]))
    arguments = random_arguments(load(name), chat, np.random.default_rng(0))
    assert arguments["a"] == "a" and arguments["b"] % 19 == 0


def call_of(model, arguments, name="plan"):
    """The tokens of a call, as the template writes it."""
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    thinking = {} if model.name in NO_THINKING else {"reasoning_content": "Hm."}
    return model.written({"role": "assistant", "tool_calls": [{"id": "1", "function": function}], **thinking})


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_only_what_cannot_be_enforced_is_relaxed(load, name):
    model = load(name)
    parts = {
        "a": {"type": "string", "pattern": r"(a)\1", "maxLength": 2},
        "b": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "contains": {}},
        "c": {"$ref": "absent"},
        "d": {"type": "integer", "minimum": 3, "maximum": 2},
        "e": {"type": "text", "required": True},
    }
    chat = model.ask([{"name": "plan", "parameters": closed(parts, required=["a", "d"])}], "required")
    fitting = {"a": "xy", "b": [1, 1], "c": 1, "d": 4, "e": 1}
    assert model.accepts(chat, call_of(model, fitting))
    for wrong in ({"a": "xyz"}, {"b": [True]}, {"d": 2}, {"f": 1}):
        assert not model.accepts(chat, call_of(model, fitting | wrong))
    for key, part in parts.items():
        with pytest.raises(RequestError, match=f"tools \\(f\\) is invalid.* at #/properties/{key} "):
            ask_for(model, parameters=closed({key: part}, required=[key]), strict=True)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (closed({"a>b": {}}), "properties at # .* holds >"),
        (closed({"a": {"const": "</parameter>"}}), "const at #/properties/a allows no string"),
        ({"type": "string"}, "type at # must allow an object"),
    ],
)
def test_a_schema_that_tags_cannot_hold_is_refused_by_name_if_strict(load, schema, words):
    assert ask_for(load("qwen3_5_think"), parameters=schema).request.grammar
    with pytest.raises(RequestError, match=words):
        ask_for(load("qwen3_5_think"), parameters=schema, strict=True)


# It has the shape of Codex's grammar for patches.
EDITS = """start: "== begin" LF edit+ "== end" LF?
edit: "== file " name LF line*
name: /(.+)/
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
EDIT = '== begin\n== file "é".py\n+print(\'a\\n\', "<b>\t日本")\\\n+\n-😀\n== end\n'


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_custom_tools_text_is_held_to_its_grammar(load, name):
    model = load(name)
    tool = {"type": "custom", "format": {"type": "grammar", "syntax": "lark", "definition": EDITS}}
    chat = model.ask([tool | {"name": "plan"}])
    ids = call_of(model, {"input": EDIT})
    assert model.accepts(chat, ids)
    assert decoded(parse(chat.reply_spec, model.shown(chat, ids)))[-1] == ("arguments", {"input": EDIT})
    for wrong in (EDIT.replace("\n-", "\n"), EDIT.replace("\n", "\\n"), EDIT[:-3]):
        assert not model.accepts(chat, call_of(model, {"input": wrong}))

    pattern = "[\"'\\\\\\n<é]{2,6}[^a]"
    chat = ask_for(model, type="custom", format={"type": "grammar", "syntax": "regex", "definition": pattern})
    rng = np.random.default_rng(0)
    found = list(filter(None, (random_arguments(model, chat, rng) for _ in range(5))))
    assert found and all(re.fullmatch(pattern, each["input"]) for each in found)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_tools_that_are_not_allowed_are_shown_but_cannot_be_called(load, mode):
    model = load("qwen3")
    tools = [{"name": "plan"}, {"name": "rest"}]
    flat = {"mode": mode, "tools": [{"type": "function", "name": "rest"}, {"type": "web_search"}]}
    nested = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "rest"}}]}}
    for choice in (flat, nested):
        chat = model.ask(tools, {"type": "allowed_tools"} | choice)
        assert chat.request.prompt == model.ask(tools).request.prompt
        assert model.accepts(chat, call_of(model, {}, "rest"))
        assert not model.accepts(chat, call_of(model, {}, "plan"))
        assert model.accepts(chat, model.written({"role": "assistant", "content": "No"})) == (mode == "auto")


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_call_that_is_cut_anywhere_leaves_no_text(load, name):
    model = load(name)
    chat = model.ask(choice="required")
    text = model.shown(chat, model.written(reply_with_calls(name)[0]))
    for stop in range(len(text)):
        pieces = parse(chat.reply_spec, text[:stop], is_cut=True)
        assert not "".join(found for kind, found in pieces if kind == "text").strip(), text[:stop]
        assert parse(chat.reply_spec, text[:stop], [stop // 2, stop], is_cut=True) == pieces


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>commentary<|message|>B<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.plan <|constrain|>json<|message|>"
            '{"count":1}',
            [("thinking", "A"), ("text", "B"), ("call", "plan"), ("arguments", {"count": 1})],
        ),
        ("gptoss", "<|channel|>analysis to=python<|message|>1", None),
        ("gptoss", "No header", None),
        ("muse_glimmer", " to=self<|message|>A<|eom|><|start|>assistant to=us", [("thinking", "A")]),
        (
            "llama3_2",
            "[plan(count=1, a_text='it's \\x41', stops=(1,),)]",
            [("call", "plan"), ("arguments", {"count": 1, "a_text": "it's A", "stops": [1]})],
        ),
        ("llama3_2", "[other(count=1)]", None),
        (
            "qwen3_coder",
            "<tool_call><function=plan><parameter=count>many</parameter><parameter=new>[1]</parameter></tool_call>Hi",
            [("call", "plan"), ("arguments", {"count": "many", "new": [1]}), ("text", "Hi")],
        ),
        ("qwen3_coder", "A <tool_call>\n<function=other>\n</function>", None),
    ],
)
def test_what_models_write_and_templates_do_not(load, name, text, expected):
    spec = load(name).ask().reply_spec
    for cuts in ((), range(len(text))):
        assert decoded(parse(spec, text, cuts)) == (expected or [("text", text)])
    if name == "gptoss" and expected:
        assert load(name).accepts(load(name).ask(), load(name).tokenizer.encode(text, False))


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#"},
        {"properties": 3},
        {"properties": {"a": {"type": [[]], "$ref": 1}}},
        {"allOf": [{"$ref": "#"}] * 9},
        {"properties": {"a": {"enum": [1], "allOf": [{"anyOf": [{}] * 9}] * 40}}},
    ],
)
def test_a_broken_schema_leaves_values_to_their_spelling(load, parameters):
    spec = load("glm4_7").ask([{"name": "f", "parameters": parameters}]).reply_spec
    text = "</think><tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert decoded(parse(spec, text)) == [("call", "f"), ("arguments", {"a": 1})]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3_5_think", []),
        ("gemma4_v10", ["<turn|>", "<|tool_response>"]),
        ("gptoss", ["<|call|>"]),
        ("glm4_7", ["<|user|>", "<|observation|>"]),
        ("muse_glimmer", ["<|eot|>"]),
        ("phi4_mini", ["<|end|>"]),
    ],
)
def test_a_reply_ends_where_the_template_ends_turns(load, name, ends):
    assert list(map(load(name).tokenizer.piece, load(name).ask().request.turn_end_ids)) == ends


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        (
            "qwen3_5_think",
            [
                "<|im_start|>user\nGo",
                "<|im_start|>user\nOn",
                "<|im_start|>assistant\n<think>\nHm",
                "<|im_start|>assistant\n<think>\n",
            ],
        ),
        ("glm4_7", ["<|user|>Go", "<|user|> On", "<|assistant|><think>Hm", "<|assistant|><think>"]),
        (
            "gptoss",
            [
                "<|start|>user<|message|>Go",
                "<|start|>user<|message|> On",
                "<|start|>assistant<|channel|>analysis",
                "<|start|>assistant",
            ],
        ),
        ("mistralai-Ministral-3-14B-Reasoning-2512", ["[INST]Go", "[INST] On"]),
    ],
)
def test_branch_points_are_where_later_prompts_part(load, name, starts):
    model = load(name)
    earlier = [{"role": "system", "content": "S"}, *[QUESTION, {"role": "assistant", "content": "A"}] * 3]
    loop = [reply_with_calls(name)[0], {"role": "tool", "tool_call_id": "1", "content": "R"}] * 2
    request = model.ask(messages=[*earlier, {"role": "user", "content": " On"}, *loop]).request
    rests = [
        b"".join(map(model.tokenizer.token_bytes, request.prompt[at:])).decode()
        for at in request.branch_points
    ]
    assert [rest[: len(start)] for rest, start in zip(rests, starts, strict=True)] == starts
    assert rests[0].count("Go") == 3
    assert len(starts) < 4 or rests[-1] == starts[-1]


@pytest.mark.parametrize(
    ("name", "effort", "words", "budget"),
    [
        ("gptoss", "high", "Reasoning: high", None),
        ("gptoss", "max", "Reasoning: high", None),
        ("gptoss", "minimal", "Reasoning: low", 256),
        ("gptoss", "none", "Reasoning: low", 0),
        ("muse_glimmer", "low", "Reasoning strength: low", None),
        ("qwen3_8", "high", "effort is set to xhigh", None),
        ("qwen3_8", "low", "effort is set to low", None),
        ("qwen3_8", "none", "<think>\n\n</think>", None),
        ("nemotron_3_super", "low", "{reasoning effort: low}", None),
        ("gemma4_v10", "medium", "<|think|>", 4096),
        ("glm4_7", "low", "<think>", 1024),
        ("glm4_7", "high", "<think>", None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "none", "", 0),
    ],
)
def test_an_effort_reaches_the_template_or_becomes_a_budget(load, name, effort, words, budget):
    model = load(name)
    request = model.ask(reasoning_effort=effort, template_kwargs=None).request
    assert words.encode() in b"".join(map(model.tokenizer.token_bytes, request.prompt))
    assert (request.thinking_budget and request.thinking_budget.tokens) == budget
