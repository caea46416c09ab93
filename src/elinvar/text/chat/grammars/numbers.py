"""The grammar of a number within bounds, in exact arithmetic."""

import json
import math
import sys
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from elinvar.text.chat.grammars.branch import Bound, Branch, Number, decimal, exact
from elinvar.text.chat.lark import LarkWriter, literal, one_of, problem_of

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
# With more digits, a float could round it to an integer.
_NO_INTEGER = r"/-?(0|[1-9][0-9]{0,7})\.[0-9]{0,6}[1-9]/"
_EXACT_FLOATS = 2**53
# llguidance's lexer has a state for each remainder, and beside bounds many more.
_MAX_REMAINDERS = 2**20
_MAX_BOUNDED_REMAINDERS = 10_000
_MAX_LISTED_MULTIPLES = 4096
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def number_text(number: Number | Fraction) -> str:
    """All its digits, without an exponent."""
    if number == int(number):
        return str(int(number))
    return format(Decimal(repr(float(number))), "f")


def number_grammar(lark: LarkWriter, branch: Branch) -> str:
    """An expression for the numbers of a branch that has no `values`."""
    if branch.excluded:
        return one_of([number_grammar(lark, each) for each in _between_excluded(branch)])
    if branch.step:
        return _multiples(lark, branch)
    if branch.is_integer:
        ends = (None if each is None else int(each) for each in branch.multiples(Fraction(1)))
        return lark.terminal(_integers(*ends))
    if branch.is_integer is None and not branch.low and not branch.high:
        return lark.terminal(f"/-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]+)?/")
    if branch.is_integer is None and _suits_llguidance(branch):
        return _from_llguidance(lark, branch)
    least = _float_within(branch.low, math.inf) if branch.low else None
    greatest = _float_within(branch.high, -math.inf) if branch.high else None
    if least is not None and greatest is not None and least > greatest:
        raise branch.error("allows no number that a float can hold", *_BOUNDS)
    numbers = _decimals(least, greatest)
    if branch.is_integer is None:
        return lark.terminal(numbers)
    if not _has_short_fraction(least, greatest):
        raise branch.error("allows no number that can be generated", "not", "oneOf", "if")
    return lark.terminal(f"{numbers} & {_NO_INTEGER}")


def _between_excluded(branch: Branch) -> list[Branch]:
    rest = replace(branch, excluded=())
    pieces = []
    for value in sorted(branch.excluded):
        pieces.append(rest.below(Bound(value, True)))
        rest = rest.above(Bound(value, True))
    if found := list(filter(None, map(Branch.tidied, [*pieces, rest]))):
        return found
    raise branch.error("allows no number", "not", "oneOf", "if")


def _has_short_fraction(least: Fraction | None, greatest: Fraction | None) -> bool:
    first = math.ceil(max(-(10**8) + 1, -(10**8) if least is None else least) * 10**7)
    return first + 1 <= min(10**8 - 1, 10**8 if greatest is None else greatest) * 10**7


def _suits_llguidance(branch: Branch) -> bool:
    """It is right for moderate bounds. Next to an exclusive one it allows numbers that round to it."""
    low, high = branch.low, branch.high
    if any(bound.value and not 1e-15 <= abs(bound.value) <= _EXACT_FLOATS for bound in (low, high) if bound):
        return False
    if low and low.is_exclusive and (low.value != 0 or (high and high.value < 1)):
        return False
    return not (high and high.is_exclusive)


def _multiples(lark: LarkWriter, branch: Branch) -> str:
    """Only llguidance's own schemas have remainders, so the bounds move to where it is exact."""
    step = branch.grid or Fraction(1)
    digits = number_text(step)
    if branch.is_integer is False or Fraction(digits) != step:
        raise branch.error("cannot be enforced here", "multipleOf")
    remainders = int(digits.replace(".", ""))
    least, greatest = branch.multiples(step)
    if remainders > _MAX_BOUNDED_REMAINDERS and least is not None and greatest is not None:
        count = (greatest - least) // step + 1
        if count <= _MAX_LISTED_MULTIPLES:
            return lark.terminal(one_of([literal(number_text(least + step * each)) for each in range(count)]))
    limit = _MAX_BOUNDED_REMAINDERS if least or greatest is not None else _MAX_REMAINDERS
    if remainders > limit or len(digits.partition(".")[2]) > 8:
        raise branch.error("has too many digits", "multipleOf")
    if branch.is_integer or not _suits_llguidance(branch):
        limit = _EXACT_FLOATS if step.denominator == 1 else 10 ** (15 - len(digits.partition(".")[2]))
        inner = branch.above(Bound(-limit, False)) if branch.low else branch
        inner = inner.below(Bound(limit, False)) if branch.high else inner
        bounds = inner.multiples(step)
        if not inner.tidied() or any(each and not -limit <= each <= limit for each in bounds):
            raise branch.error(f"cannot be enforced for numbers beyond {limit}", "multipleOf")
        low, high = (None if each is None else Bound(json.loads(number_text(each)), False) for each in bounds)
        branch = replace(branch, low=low, high=high)
    return _from_llguidance(lark, branch)


def _from_llguidance(lark: LarkWriter, branch: Branch) -> str:
    schema: dict[str, object] = {"type": "integer" if branch.is_integer else "number"}
    if branch.low:
        schema["exclusiveMinimum" if branch.low.is_exclusive else "minimum"] = branch.low.value
    if branch.high:
        schema["maximum"] = branch.high.value
    if branch.step and branch.grid:
        schema["multipleOf"] = json.loads(number_text(branch.grid))
    expression = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    if branch.step and (problem := problem_of(f"start: {expression}")):
        raise branch.error(f"cannot be enforced: {problem}", "multipleOf")
    return lark.shared_rule(expression)


def _float_within(bound: Bound, inwards: float) -> Fraction:
    """The nearest float that the bound allows. Any number on its inner side rounds to one that fits."""
    nearest = float(max(-sys.float_info.max, min(bound.value, sys.float_info.max)))
    is_outside = nearest < bound.value if inwards > 0 else nearest > bound.value
    if is_outside or (bound.is_exclusive and nearest == bound.value):
        nearest = math.nextafter(nearest, inwards)
    if math.isinf(nearest):
        return decimal(bound.value) + int(math.copysign(1, inwards))
    return exact(nearest, is_low=inwards > 0)


def _integers(least: int | None, greatest: int | None) -> str:
    """An expression for the integers between two that are allowed."""
    choices = _naturals(max(least or 0, 0), greatest)
    negated = _naturals(max(-(greatest or 0), 1), None if least is None else -least)
    choices += [f"-{each}" for each in negated]
    # As in llguidance's own ranges.
    if least is greatest is None or (least is not None and greatest is not None and least < 0 <= greatest):
        choices.append("-0")
    return f"/{'|'.join(choices)}/"


def _naturals(first: int, last: int | None) -> list[str]:
    """Regular expressions for runs of integers. In each, one digit has a range and later ones are free."""
    runs = []
    if last is None:
        runs.append(f"[1-9][0-9]{{{len(str(first))},}}")
        last = 10 ** len(str(first)) - 1
    while first <= last:
        zeros = len(str(first)) - len(str(first).rstrip("0")) if first else 0
        free = min(zeros, len(str(last - first + 1)) - 1)
        head, digit = divmod(first // 10**free, 10)
        count = min(10 - digit, (last - first + 1) // 10**free)
        runs.append(f"{head or ''}[{digit}-{digit + count - 1}][0-9]{{{free}}}")
        first += count * 10**free
    return runs


def _decimals(least: Fraction | None, greatest: Fraction | None) -> str:
    """An expression for the numbers between two that are allowed."""

    def magnitudes(low: Fraction | None, high: Fraction | None, has_zero: bool) -> str:
        conditions = [f"/{_WHOLE}{_FRACTION}/"]
        if low is not None and low > 0:
            conditions.append(one_of([_greater(low), _equal(low)]))
        elif not has_zero:
            conditions.append(_greater(Fraction(0)))
        if high is not None:
            conditions.append(f"~{_greater(high)}")
        return f"({' & '.join(conditions)})"

    choices = []
    if greatest is None or greatest >= 0:
        choices.append(magnitudes(least, greatest, has_zero=True))
    if least is None or least < 0:
        flipped = [None if each is None else -each for each in (greatest, least)]
        choices.append(f"{literal('-')} {magnitudes(flipped[0], flipped[1], has_zero=False)}")
    return one_of(choices)


def _equal(number: Fraction) -> str:
    whole, _, decimals = number_text(number).partition(".")
    return rf"/{whole}\.{decimals}0*/" if decimals else rf"/{whole}(\.0+)?/"


def _greater(number: Fraction) -> str:
    """A regular expression that holds, of all numbers without a sign, the greater ones."""
    whole, _, decimals = number_text(number).partition(".")
    choices = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}", rf"{whole}\.{decimals}0*[1-9][0-9]*"]
    for at, digit in enumerate(whole):
        if digit != "9":
            choices.append(f"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}{_FRACTION}")
    significant = decimals.lstrip("0")
    zeros = len(decimals) - len(significant)
    if zeros:
        choices.append(rf"{whole}\.0{{0,{zeros - 1}}}[1-9][0-9]*")
    for at, digit in enumerate(significant):
        if digit != "9":
            choices.append(rf"{whole}\.0{{{zeros}}}{significant[:at]}[{int(digit) + 1}-9][0-9]*")
    return f"/{'|'.join(choices)}/"
