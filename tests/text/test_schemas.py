"""The grammars of JSON schemas, through the real matcher, with `jsonschema` as the judge."""

import contextlib
import datetime
import enum
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.schemas import FORMATS, matcher_of, measure, validator_of, walk
from elinvar import RequestError
from elinvar.text.chat.grammars.patterns import search_language
from elinvar.text.chat.grammars.regular import LanguageError, probe
from elinvar.text.chat.lark import byte_matcher
from tests.support.random_schemas import random_schema

BIG = 2**53 + 1
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
# As in zod's email: no dot at the start, and no two in a row.
ADDRESS = {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.'+-]+@([a-z]+\.)+[a-z]{2,}$"}


def closed(*required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def allows(start, text):
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"const": BIG}, [BIG], [BIG - 1]),
        (
            {"items": {"enum": [{"a": [BIG, 1e-7]}]}},
            ['[{"a": [9007199254740993, 0.0000001]}]'],
            [[{"a": []}]],
        ),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1, 0], [2**63, ~(2**63)]),
        (INTEGER | {"minimum": 0, "exclusiveMaximum": 2**64}, [0, 2**64 - 1], [2**64, -1]),
        (INTEGER | {"exclusiveMinimum": 0, "maximum": 2**53 - 1}, [1, 2**53 - 1], [0, 2**53]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1, "multipleOf": 7}, [-14, 7 * 10**14], [8]),
        (INTEGER | {"minimum": 1, "maximum": 10**8, "multipleOf": 86400}, [86400], [0, 86401]),
        ({"minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [-(10**300), 0.5, 10**38], [10**39]),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, 0.0, 0.51]),
        ({"exclusiveMaximum": 1}, [0.999, -3], [1, "0.99999999999999999999"]),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1, "1.00000000000000000001"]),
        ({"properties": {"a": INTEGER}}, ['{"a": 1, "\\u0062": ""}'], ['{"a": 1, "\\u0061": ""}']),
        ({"patternProperties": {"^a": INTEGER}}, [{"ab": 1, "b": ""}], ['{"\\u0061": ""}', {"a": ""}]),
        (closed("n", n=INTEGER) | {"patternProperties": {"^n$": {"minimum": 5}}}, [{"n": 5}], [{"n": 4}]),
        ({"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}}, [{"ab": 5, "a": 1}], [{"ab": 4}]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
        (closed(a={}, b={}, c={}) | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"b": 1}]),
        ({"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        (ADDRESS, ['"o\'b.c@d.ch"'], ['".a@d.ch"', '"a..b@d.ch"', '"a@d"']),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,}$"}, ['"a1B"', '"\\"1B"'], ['"a1b"', '"1B"', '"\\r1B"']),
        ({"pattern": r"^\D\S[\w\W]$|^[\w.-]$"}, ['"aéé"', '"-"'], ['"٣aa"', '"a\\u001ca"', '","']),
        ({"pattern": "^((?!ab).)*$"}, ['""', '"ba"'], ['"cabc"']),
        ({"pattern": "^(a+(/|$))+$"}, ['"a/aa/a"', '"a/"'], ['""', '"a//"']),
        ({"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"0000-01-01"']),
        ({"oneOf": [{"maximum": 5}, {"minimum": 3}], "type": "integer"}, [2, 6], [3, 5]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, 1]),
        ({"oneOf": [closed(a=INTEGER), closed(b=INTEGER)]}, [{"a": 1}, {"b": 1}], [{}]),
        ({"not": {"enum": ["a", 2, None]}}, ['"b"', 3, True], ['"a"', 2, 2.0, None]),
        (
            {"if": {"maxLength": 1}, "then": {"const": "a"}, "else": {"pattern": "b"}},
            ['"a"', '"ab"'],
            ['"b"'],
        ),
        (
            {"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2},
            [[], [3, 1]],
            [[1, 1], [1, 2, 3]],
        ),
        ({"items": {"$ref": "#", "maxItems": 1}, "type": "array"}, [[[[]], []]], [[[[], []]]]),
        ({"$id": "urn:a", "$ref": "#b", "$defs": {"x": {"$anchor": "b", "const": 1}}}, [1], [2]),
        (
            closed(a={"const": "\x7f"}, b=closed("c", c={"$ref": "#/properties/b"})),
            [{"a": "\x7f"}],
            ['{"b": '],
        ),
    ],
)
def test_a_grammar_allows_what_fits_and_nothing_else(schema, allowed, forbidden):
    start = matcher_of(schema)
    for value in allowed + forbidden:
        assert allows(start, value if isinstance(value, str) else json.dumps(value)) == any(
            value is each for each in allowed
        ), value
    assert {outcome for outcome, _ in measure(schema, 5, random.Random(0))} <= {
        "accepted",
        "valid",
        "unfinished",
    }


@pytest.mark.parametrize(
    "annotation",
    [
        {"format": "path"},
        {"format": 3},
        {"title": {"$ref": "nowhere"}, "examples": [{"$ref": "http://127.0.0.1:1/"}], "default": {"not": 1}},
        {"deprecated": True, "contentSchema": {"contains": 1}, "discriminator": {}, "x-guidance": 1},
        {"$schema": "http://json-schema.org/draft-03/schema", "id": "http://[", "$comment": 1},
        {"$schema": "mine", "$id": "not a URI", "$vocabulary": {}, "$defs": {"unused": {"$ref": "absent"}}},
        {"uniqueItems": False, "then": False, "minimum": "of another type"},
    ],
)
def test_an_annotation_changes_nothing(annotation):
    plain, annotated = (matcher_of(STRING | more) for more in ({}, annotation))
    assert walk(annotated, random.Random(1)) == walk(plain, random.Random(1))


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"pattern": r"(a)\1"}, "pattern at #/properties/a~1b has a back-reference"),
        ({"pattern": "(?<=a)b"}, "pattern at .* look-behind"),
        ({"pattern": r"\p{Nope}"}, "pattern at .* invalid"),
        (STRING | {"pattern": "^a$", "minLength": 2}, "minLength at .* no value"),
        (INTEGER | {"exclusiveMinimum": 1, "exclusiveMaximum": 2}, "exclusiveMaximum at .* no value"),
        ({"pattern": r"^(\S+\s+){0,99}\S+$", "maxLength": 5000}, "pattern at .* too complex"),
        ({"uniqueItems": True}, "uniqueItems at"),
        ({"items": {"contains": {}}}, "contains at #/properties/a~1b/items is not supported"),
        ({"minProperties": 2}, "minProperties at .* repeating"),
        ({"minLength": -1}, "minLength at .* must be a count"),
        ({"minimum": 1, "maximum": 2**53, "multipleOf": 86400}, "multipleOf at"),
        ({"$ref": "http://127.0.0.1:1/a.json"}, r"\$ref at .* not within the schema"),
        ({"$ref": "#/properties/a~1b"}, r"\$ref at .* leads back"),
        ({"$ref": "#"}, "required at # allows no value"),
        ({"properties": {str(key): {} for key in range(1001)}}, "properties at .* more than 1000"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword_and_place(part, words):
    with pytest.raises(RequestError, match=f"is invalid or not supported: {words}"):
        matcher_of(closed("a/b", **{"a/b": part}))


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "ab", ".", "[^a]", "^", "$"])
    parts = [random_pattern(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    inner = rng.choice(["", "", "|"]).join(parts)
    return rng.choice(["({})", "({})", "(?={})", "(?!{})", "({})?", "({})*", "({})+", "({}){{2}}"]).format(
        inner
    )


def test_a_pattern_allows_the_texts_in_which_python_finds_it():
    rng = random.Random(0)
    texts = ["".join(each) for length in range(5) for each in itertools.product("abc", repeat=length)]
    compared = 0
    for pattern in (random_pattern(rng, 2) + random_pattern(rng, 3) for _ in range(150)):
        with contextlib.suppress(LanguageError):
            language = probe(search_language(pattern))
            assert list(filter(language.holds, texts)) == list(filter(re.compile(pattern).search, texts)), (
                pattern
            )
            compared += 1
    assert compared > 100


def test_bounds_are_exact_for_integers_and_floats():
    rng = random.Random(0)
    for _ in range(150):
        low, high = sorted(
            round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 20), rng.randint(0, 3)) for _ in "ab"
        )
        low, high = (rng.choice([each, int(each)]) for each in (low - 2, high + 2))
        names = [rng.choice([name, "exclusive" + name.capitalize()]) for name in ("minimum", "maximum")]
        schema = {"type": rng.choice(["integer", "number"]), names[0]: low, names[1]: high}
        start, judge = matcher_of(schema), validator_of(schema)
        for value in (int(bound) + step for bound in (low, high, (low + high) / 2) for step in (-1, 0, 1)):
            is_exact = abs(value) < 2**53 and schema["type"] == "integer"
            if is_exact or not judge.is_valid(value):
                assert allows(start, str(value)) == judge.is_valid(value), (schema, value)
        assert judge.is_valid(json.loads(walk(start, rng))), schema


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    home: Path


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Household(pydantic.BaseModel, extra="forbid"):
    key: uuid.UUID
    since: datetime.datetime
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    colours: set[Colour]
    counts: dict[Colour, Annotated[int, pydantic.Field(ge=0, lt=2**64)]]
    share: Annotated[float, pydantic.Field(gt=0, lt=1)]


def test_pydantic_takes_whatever_its_schema_allows():
    start, rng = matcher_of(Household.model_json_schema()), random.Random(0)
    households = [Household.model_validate_json(walk(start, rng)) for _ in range(20)]
    assert {type(each.pet) for each in households} == {Cat, Dog}


def test_whatever_a_random_schemas_grammar_allows_is_valid():
    outcomes = [
        outcome
        for seed in range(150)
        for outcome in measure(random_schema(random.Random(seed)), 3, random.Random(seed))
    ]
    assert not [each for each in outcomes if each[0] not in ("accepted", "refused", "valid", "unfinished")]
    assert outcomes.count(("valid", "")) > 200


def test_where_llguidance_is_right_its_masks_are_kept():
    """The first release had it compile every schema, and masks decide answers."""
    properties = {
        "text": STRING | {"minLength": 1, "maxLength": 9},
        "code": STRING | {"pattern": r"^[A-Z]\d+$|x\\"},
        "count": INTEGER | {"minimum": -5, "maximum": 300},
        "even": INTEGER | {"exclusiveMinimum": 0, "multipleOf": 2},
        "size": {"type": "number", "exclusiveMinimum": 0},
        "pair": {"prefixItems": [{"enum": [1.5, "a\n", None]}, {"type": "boolean"}], "maxItems": 3},
        "open": {
            "allOf": [{"properties": {"second": {}}}, {"required": ["third"], "properties": {"first": {}}}]
        },
    }
    exact = set(FORMATS) - {"date", "time", "date-time", "hostname"}
    schema = closed("count", **properties, **{name: STRING | {"format": name} for name in sorted(exact)})
    options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    starts = [
        matcher_of(schema),
        byte_matcher(f"start: %json {json.dumps(schema | {'x-guidance': options})}"),
    ]
    rng = random.Random(0)
    for text in filter(None, (walk(starts[0], rng) for _ in range(40))):
        ours, theirs = (start.deep_copy() for start in starts)
        for byte in text.encode():
            assert ours.compute_bitmask() == theirs.compute_bitmask(), text
            assert ours.consume_token(byte) and theirs.consume_token(byte)
