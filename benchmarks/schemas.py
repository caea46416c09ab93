"""The share of a folder's JSON schemas that are accepted, and the share of their outputs that validate.

    python -m benchmarks.schemas FOLDER [--every N] [--walks N]

An output is a random walk through the real matcher, a byte at a time. It favours what a careless grammar
gets wrong: escapes, runs of one digit, and characters beyond ASCII. `jsonschema` is the judge, by each
schema's own draft, and fetches nothing. The formats that it checks depend on the packages installed beside
it: `pip install "jsonschema[format-nongpl]"`.
"""

import argparse
import json
import random
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema
import referencing
from llguidance import LLMatcher

from elinvar.errors import RequestError
from elinvar.sampling.grammar import Format, format_part, joined
from elinvar.text.chat.lark import byte_matcher

FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_CLOSERS = b'"}]'
_FAVOURED = b'"\\u,:{[-.09'
_MAX_BYTES = 3000


class MatcherError(Exception):
    """A grammar that was accepted failed on the way."""


class _Written(float):
    """A float that remembers its digits, for `multipleOf`."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def matcher_of(schema: Any) -> LLMatcher:
    """Raises `RequestError` as a request would."""
    return byte_matcher(joined(format_part(Format("json_schema", json.dumps(schema)))).source)


def walk(start: LLMatcher, rng: random.Random) -> str | None:
    """A text that the matcher accepts, or None if the walk did not end in time."""
    matcher = start.deep_copy()
    text = bytearray()
    patience = rng.choice([10, 100, 600])
    while len(text) < _MAX_BYTES:
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            raise MatcherError(matcher.get_error().partition("\n")[0])
        allowed = [byte for byte in range(255) if mask[byte]]
        if matcher.is_accepting() and (not allowed or rng.random() < 0.1):
            return text.decode()
        pools = [
            (0.9 if len(text) > patience else 0.1, _CLOSERS),
            (0.3, _FAVOURED),
            (0.1, text[-1:]),
            (0.7, range(128)),
        ]
        choices = ([byte for byte in pool if mask[byte]] for odds, pool in pools if rng.random() < odds)
        byte = rng.choice(next(filter(None, choices), allowed))
        repeats = 20 if byte in b"09" and rng.random() < 0.1 else 1
        text += bytes([byte] * matcher.try_consume_tokens([byte] * repeats))
    return None


def validator_of(schema: Any) -> Any:
    """It divides in decimal, since in floats 0.07 is no multiple of 0.01."""
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)

    def multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Iterator[Exception]:
        if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step!r}")

    checker = jsonschema.FormatChecker(())
    known = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    checker.checkers = {name: known[name] for name in FORMATS if name in known}
    judge = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})
    return judge(schema, format_checker=checker, registry=referencing.Registry())


def measure(schema: Any, walks: int, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Each outcome, with its details."""
    try:
        start = matcher_of(schema)
    except RequestError as error:
        yield "refused", error.problem
        return
    yield "accepted", ""
    for _ in range(walks):
        try:
            text = walk(start, rng)
        except MatcherError as error:
            yield "failed on the way", str(error)
            continue
        if text is None:
            yield "unfinished", ""
            continue
        value = json.loads(text, parse_float=_Written)
        try:
            problem = jsonschema.exceptions.best_match(validator_of(schema).iter_errors(value))
        except Exception as error:  # Such as a pattern that Python cannot read.
            yield "not judged", repr(error)
        else:
            yield ("invalid", f"{problem.validator}: {problem.message[:200]}") if problem else ("valid", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth schema")
    parser.add_argument("--walks", type=int, default=5, help="for each schema")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    counts: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    for path in sorted(arguments.folder.rglob("*.json"))[:: arguments.every]:
        name = str(path.relative_to(arguments.folder))
        for outcome, details in measure(json.loads(path.read_bytes()), arguments.walks, random.Random(name)):
            counts[outcome] += 1
            if details:
                print(f"{outcome}\t{name}\t{details[:300]!a}", flush=True)
            if outcome == "refused":
                reasons[re.sub(r" at #.*", "", details)[:60]] += 1
    print(f"Checked formats: {', '.join(sorted(validator_of({}).format_checker.checkers))}")
    print(f"Commonest refusals: {reasons.most_common(10)}")
    print(f"Counts: {dict(counts)}")
    print(f"Accepted: {counts['accepted'] / (counts['accepted'] + counts['refused']):.2%} of schemas")
    print(f"Valid: {counts['valid'] / (counts['valid'] + counts['invalid']):.2%} of judged outputs")


if __name__ == "__main__":
    main()
