"""Custom tools' grammars, as the languages that every format of calls is held to."""

import pytest

from elinvar.text.chat.grammars.closers import without_closer
from elinvar.text.chat.grammars.custom import MAX_NESTING, text_language
from elinvar.text.chat.grammars.regular import LanguageError, probe
from elinvar.text.chat.tools import TextGrammar

SUMS = """
// Recursion at a rule's ends, also by way of another rule, has no limit.
?start: sum
sum: sum "+" sum -> add
   | product
   | "-" sum
   | "(" sum ")"
   | NUMBER
product: sum "*" NUMBER
%import common (NUMBER, WS)
%ignore WS
"""
DEEPEST = "(" * MAX_NESTING + "1" + ")" * MAX_NESTING


@pytest.mark.parametrize(
    ("syntax", "definition", "allowed", "forbidden"),
    [
        ("lark", SUMS, [" 1 +\n(2*3)", "-1*2+" * 99 + "1", DEEPEST], ["1+", f"({DEEPEST})"]),
        ("lark", 'start: "a" more?\nmore: "," start', ["a," * 99 + "a"], ["a,", ""]),
        (
            "lark",
            'start: A~2 ["x"i] "0".."3"{2}\r\nA: /[^\\/]/ "\\x41"\r\n',
            ["éA\nAX03"],
            ["/A/A00", "aA00"],
        ),
        ("lark", 'start: /[a-z]*/ "z" N # Greedy.\n%import common.INT -> N', ["zz1", "z1"], ["a1"]),
        ("lark", 'start: WORD\nWORD: /[a-z]+/ & ~"no"', ["not"], ["no"]),
        ("regex", r"^(?P<day>\w+)/[[:digit:]]{2}(?i:am)$", ["día/10Am"], ["a/1am", " a/10am"]),
        ("regex", "a*", ["", "aa"], ["b"]),
    ],
)
def test_a_grammar_allows_its_texts_and_no_others(syntax, definition, allowed, forbidden):
    language = probe(text_language(TextGrammar(syntax, definition)))
    assert [text for text in allowed + forbidden if language.holds(text)] == allowed


@pytest.mark.parametrize(
    ("syntax", "definition", "words"),
    [
        ("lark", "start: absent", "is invalid.*absent"),
        ("lark", '{"grammars": []}', "is invalid"),
        ("lark", 'start: "a" <[2]>', "not plain Lark"),
        ("lark", "start: %json {}", "%json"),
        ("lark", 'start: a\na[lazy]: /.*/ "!"', "lazy"),
        ("lark", 'start: "a" start', "allows no text"),
        ("regex", "(a", "not closed"),
        ("regex", r"(a)\1", "back-reference"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_says_why(syntax, definition, words):
    with pytest.raises(LanguageError, match=words):
        text_language(TextGrammar(syntax, definition))


@pytest.mark.parametrize(
    ("definition", "allowed", "forbidden"),
    [
        ('start: "(" start ")" | /[^()]+/', "((</b> <))", "((a</a>))"),
        ('start: "(" start ")" | start ("<" | "/") start | /[a-z>]+/', "(a<b/a>)", "(a</a>)"),
        ('start: "(" start ")" | "<" "/" /[a-z]/ ">"', "(</b>)", "(</a>)"),
        ('start: "(" start ")" | "</" /[a-z]/ ">"', "(</b>)", "(</a>)"),
    ],
)
def test_rules_that_nest_cannot_spell_the_closing_tag(definition, allowed, forbidden):
    language = probe(without_closer(text_language(TextGrammar("lark", definition)), "</a>"))
    assert language.holds(allowed) and not language.holds(forbidden)
