"""When a thinking budget forces tokens. Here a token is a character's code."""

import pytest

from elinvar.sampling.thinking import ThinkingBudget, ThinkingMeter


def written(wanted, tokens, has_begun=False, closing="]>", final_closing=""):
    """What a model that wants to write `wanted` does write."""
    budget = ThinkingBudget(
        tokens=tokens,
        start="<[",
        end="]>",
        has_begun=has_begun,
        closing=tuple(map(ord, closing)),
        final_closing=tuple(map(ord, final_closing)),
    )
    meter = ThinkingMeter(budget)
    text = ""
    for letter in wanted:
        while meter.forced is not None:
            text += chr(meter.forced)
            meter.accept(meter.forced, text[-1])
        text += letter
        meter.accept(ord(letter), letter)
    return text


@pytest.mark.parametrize(
    ("wanted", "settings", "expected"),
    [
        (" \n<[abcd", {"tokens": 2}, " \n<[ab]>cd"),
        ("abcd", {"tokens": 0, "has_begun": True}, "]>abcd"),
        ("<[a]>bcd<[efgh", {"tokens": 4}, "<[a]>bcd<[efgh"),
        ("x<[abcd", {"tokens": 1}, "x<[abcd"),
        ("<[a]>b<[cde<[f", {"tokens": 4, "closing": "]>+", "final_closing": "]>+!"}, "<[a]>b<[c]>+de<[]>+!f"),
    ],
)
def test_thinking_is_closed_once_its_budget_is_spent(wanted, settings, expected):
    assert written(wanted, **settings) == expected
