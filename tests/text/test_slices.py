"""A long text is tokenized in slices, and gets exactly the tokens that the library gives the whole."""

import pickle
import random

import pytest

from elinvar.checkpoint.locate import locate
from elinvar.text import slices
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text

SLICE = 2000
PROSE = sample_text()[:50_000]
RUNS = [
    *"aA日 \n\t=/7😀\0\N{COMBINING ACUTE ACCENT}",
    "ab",
    "1234567",
    " \n",
    "\r\n",
    "the ",
    "<|im_end|>",
    "<s>",
]


@pytest.fixture
def short_slices(monkeypatch):
    for module in ("slices", "tokenizer"):
        monkeypatch.setattr(f"elinvar.text.{module}.SLICE_CHARS", SLICE)
    monkeypatch.setattr(slices, "_MARGIN", 200)


def random_text(rng):
    parts = ["A"]
    while sum(map(len, parts)) < 4 * SLICE:
        length = rng.choice([1, 1, 5, 300, 700, 3000]) + rng.randrange(3)
        start = rng.randrange(len(PROSE))
        digits = "".join(rng.choices("0123456789", k=length))
        run = rng.choice(RUNS)
        parts.append(
            rng.choices([PROSE[start : start + length], digits, run * (length // len(run) + 1)], [2, 1, 8])[0]
        )
    return "".join(parts)


@pytest.mark.slow
def test_slices_give_the_whole_texts_tokens(tokenizer_pair, short_slices):
    ours, library = tokenizer_pair
    for seed in range(20):
        text = random_text(random.Random(seed))
        add_special_tokens = bool(seed % 2)
        whole = library.encode(text, add_special_tokens=add_special_tokens)
        expected = [(token, *span) for token, span in zip(whole.ids, whole.offsets, strict=True)]
        assert list(ours.encode_with_spans(text, add_special_tokens)) == expected, seed
        assert ours.encode(text, add_special_tokens, stop_after=len(whole.ids)) == whole.ids, seed


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", [PROSE[:999], "1234567", " ", "a", "😀", "<|im_end|>"], ids=lambda unit: unit[:9]
)
def test_no_slice_grows(tokenizer_pair, short_slices, unit, request):
    ours, library = tokenizer_pair
    text = unit * (5 * SLICE // len(unit))
    assert ours.encode(text, False) == library.encode(text, add_special_tokens=False).ids
    longest = max(part.stop - part.start for part in slices.Slicer(library).slices(text, False))
    # These tokenize such a run by its whole length, or by what stands at its end.
    kind = request.node.callspec.params["tokenizer_pair"]
    is_one_word = kind == "unigram" and unit != PROSE[:999]
    assert longest == SLICE or is_one_word or (unit == " " and kind in ("stripping", "normalizing"))


@pytest.mark.parametrize("unit", ["one two ", "a", " \n"])
def test_a_text_that_is_far_too_long_is_not_tokenized_whole(tiny_model, short_slices, unit):
    tokenizer = Tokenizer(locate(str(tiny_model)))
    assert 100 < len(tokenizer.encode(unit * 100_000, stop_after=100)) <= SLICE


def test_a_tokenizer_that_has_sliced_can_be_pickled(tiny_model, short_slices):
    tokenizer = Tokenizer(locate(str(tiny_model)))
    ids = tokenizer.encode(PROSE[: 3 * SLICE])
    assert pickle.loads(pickle.dumps(tokenizer)).encode(PROSE[: 3 * SLICE]) == ids
