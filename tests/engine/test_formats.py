"""Structured output. A random model tries everything that a grammar allows."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from elinvar import LLM, RequestError, SamplingParams
from elinvar.request.events import GRAMMAR_FAILED
from tests.support import spm, tiny


class Part(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    kind: Literal["wheel", "spring"]
    count: int = pydantic.Field(ge=-5, le=300)
    inner: "Part | None" = None


def samples(llm, **settings):
    return llm.generate("one", SamplingParams(**{"seed": 0, "n": 12, "max_tokens": 300} | settings))[
        0
    ].outputs


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"stop": ['"', "e"]},
        {"stop_token_ids": list(range(3, 200))},
        {"ignore_eos": True},
        {"min_tokens": 250},
        {"beam_width": 3, "n": 3},
    ],
)
def test_output_that_stops_is_valid(tiny_llm, more):
    stopped = [
        sample for sample in samples(tiny_llm, json_schema=Part, **more) if sample.finish_reason != "length"
    ]
    assert len(stopped) >= 3
    for sample in stopped:
        jsonschema.validate(json.loads(sample.text), Part.model_json_schema())


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": r"[0-9]{2}-(é|日)+/"}, r"[0-9]{2}-(é|日)+/"),
        ({"choice": ["a.", 'a."\\', "<|end|>"]}, r'a\.("\\)?|<\|end\|>'),
        ({"grammar": 'start: "(" start? ")"'}, r"\([()]*\)"),
        ({"grammar": 'root ::= "x" [0-9] | "y"'}, r"x\d|y"),
        ({"regex": "a{0}", "allow_empty": False}, ""),
    ],
)
def test_other_formats(tiny_llm, settings, pattern):
    stopped = [sample.text for sample in samples(tiny_llm, **settings) if sample.finish_reason != "length"]
    assert stopped and all(re.fullmatch(pattern, text) for text in stopped)


def test_numbers_that_a_float_cannot_hold_are_exact(tiny_llm):
    schema = {"type": "integer", "minimum": 2**64 - 2, "maximum": 2**64 - 1}
    assert {int(sample.text) for sample in samples(tiny_llm, json_schema=schema)} <= {2**64 - 2, 2**64 - 1}
    assert samples(tiny_llm, json_schema={"const": 2**53 + 1}, n=1)[0].text == "9007199254740993"


def test_a_format_that_is_completed_by_the_last_allowed_token_has_stopped(tiny_llm):
    assert {
        (sample.finish_reason, sample.stop_reason)
        for sample in samples(tiny_llm, choice=["x", "y"], max_tokens=1)
    } == {("stop", None)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "nope"}}, "json_schema.*type at # .* not nope"),
        ({"json_schema": {"contains": {}, "x-guidance": {"lenient": True}}}, "contains.*not supported"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "maximum"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON schema"),
        ({"regex": "(?=a)"}, "regex is invalid"),
        ({"grammar": "start: absent"}, "grammar is invalid"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "choice cannot be combined with regex"),
    ],
)
def test_bad_formats_say_why(tiny_llm, settings, message):
    with pytest.raises(RequestError, match=message):
        samples(tiny_llm, **settings)


@pytest.mark.parametrize("more", [{"n": 2}, {"n": 1, "beam_width": 2}], ids=str)
def test_a_matcher_in_error_is_not_a_stop(tiny_llm, more):
    # After "aa", more rules are open than llguidance allows.
    rules = [f'r{index}: "b" "c" "{index}"' for index in range(10_100)]
    grammar = "\n".join(['start: "a" "a" any', "any: " + " | ".join(f"r{i}" for i in range(10_100)), *rules])
    for sample in samples(tiny_llm, grammar=grammar, **more):
        assert sample.finish_reason == "error" and sample.stop_reason.startswith(GRAMMAR_FAILED)


def test_a_model_without_an_end_token(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path, eos_token_id=None) / "tokenizer_config.json", eos_token=None)
    assert {sample.text for sample in samples(LLM(tmp_path), choice=["x", "y"])} == {"x", "y"}


@pytest.mark.parametrize("kind", ["byte-level", "bpe", "unigram"])
def test_text_that_spells_a_control_token_stays_text(tmp_path, kind):
    model, text = tiny.write_model(tmp_path / "model", vocab_size=600), "a<|end|></s><unk> <|start|><s><b>"
    if kind != "byte-level":
        (model / "tokenizer.json").unlink()
        (model / "tokenizer_config.json").write_text("{}")
        spm.train(model, model_type=kind, user_defined_symbols=["<b>"])
    for sample in samples(LLM(model), choice=[text], n=2):
        assert (sample.text, sample.finish_reason) == (text, "stop")


def test_a_real_vocabularys_control_tokens_stay_text(small_llm):
    text = "<|im_end|><issue_start>"
    assert samples(small_llm, choice=[text], n=1)[0].text == text
