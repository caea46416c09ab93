"""Reads a setting from a table's cell, where everything is text."""

import json
import re
import unicodedata
from dataclasses import fields
from decimal import Decimal

from elinvar.errors import RequestError
from elinvar.sampling.params import SamplingParams
from elinvar.tools.batch.reading.columns import listed

_TEXTS = ("system", "regex", "guided_regex", "grammar", "guided_grammar", "cache_salt", "suffix", "model")
_POOLING_TEXTS = ("prompt_name", "instruction")
_TEXTS_OR_LISTS = ("stop", "bad_words")
_FRACTIONS = {field.name for field in fields(SamplingParams) if field.type is float} | {"repeat_penalty"}
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)(e[+-]?\d\d?)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([., ']\d{3})+")


def read_cell(field: str, cell: str) -> object:
    """What is not understood stays text, which the request's own checks refuse by name."""
    if field in _TEXTS or field in _POOLING_TEXTS:
        return cell
    if field in _TEXTS_OR_LISTS:
        return _json(field, cell) if re.match(r"""\[\s*["'\]]""", cell) else cell
    if cell.lstrip().startswith(("[", "{")):
        return _json(field, cell)
    if field == "choice":
        raise RequestError(field, 'must list the allowed answers, as ["yes", "no"]; or rename its column')
    plain = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    if plain in _BOOLEANS:
        return _BOOLEANS[plain]
    if field not in _FRACTIONS and _THOUSANDS.fullmatch(plain):
        raise RequestError(field, f"is {listed([cell])}; write it without a separator of thousands")
    if not _NUMBER.fullmatch(plain):
        return cell
    if field == "seed" and "e" in plain:
        raise RequestError(
            field, f"is {listed([cell])}, as a spreadsheet rounds it; format its column as text"
        )
    number = Decimal(plain.replace(",", "."))
    return int(number) if number == int(number) else float(number)


def _json(field: str, cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None
