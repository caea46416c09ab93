"""Texts and pairs become the tokens that the tokenizers library gives, and bad ones are refused by name."""

import pickle
import random

import numpy as np
import pytest
import tokenizers

from elinvar import RequestError, SamplingParams
from elinvar.checkpoint.locate import locate_tokenizer
from elinvar.errors import ContextLengthError
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.pooling.options import EmbedOptions, PairOptions
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.request.pooling import Pooling, PoolingSettings
from elinvar.text.detokenizer import decode
from elinvar.text.slices import SLICE_CHARS
from elinvar.text.tokenizer import Tokenizer

LIMIT = 40
WORDS = ["the", "Cat", "unbelievably", "naïve", "東京", "don't", "3.14", "ΟΔΟΣ", "a,b", "\n", "🙂", "x" * 30]
TEMPLATE = (
    "<|im_start|>system\n"
    "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first) or 'Judge.' }}"
    "<|im_end|>\nQuery: {{ messages[-2].content }}\nText: {{ messages[-1].content }}<|im_end|>\n\n"
)


def loaded(model):
    folder = locate_tokenizer(model)
    return folder, Tokenizer(folder)


@pytest.fixture(scope="module")
def word_pieces():
    return loaded("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def byte_pairs(small_model):
    return loaded(small_model)


def processor_of(files, task="embed", **settings):
    folder, tokenizer = files
    pooling = PoolingSettings(task=task, dimensions=8 if task == "embed" else 1, max_length=LIMIT, **settings)
    info = EngineInfo(
        fingerprint="",
        vocab_size=tokenizer.size,
        max_model_len=LIMIT,
        kv_cache_tokens=0,
        description="",
        pooling=pooling,
    )
    return InputProcessor(folder, tokenizer, EngineOptions(), info)


def truncating(tokenizer, side):
    library = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    library.enable_truncation(LIMIT, direction=side)
    return library


def texts_of(seed, count=60):
    rng = random.Random(seed)
    return [" ".join(["a", *rng.choices(WORDS, k=rng.randrange(25))]) for _ in range(count)]


def prompts(batch):
    return [list(request.prompt) for request in batch]


def embedded(processor, texts, **options):
    return processor.embeddings(texts, EmbedOptions(**options))


@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_are_tokenized_and_truncated_as_the_library_does(word_pieces, side):
    texts = [*texts_of(1), " ".join(texts_of(2, 1500)), "one [SEP] two", " "]
    assert len(texts[-3]) > SLICE_CHARS
    batch = embedded(processor_of(word_pieces), texts, truncate=side)
    expected = [encoding.ids for encoding in truncating(word_pieces[1], side).encode_batch(texts)]
    assert prompts(batch) == prompts(pickle.loads(pickle.dumps(batch))) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_have_the_librarys_tokens_and_types(word_pieces, side):
    queries, documents = texts_of(3, 200), texts_of(4, 200)
    processor = processor_of(word_pieces, "rerank", has_token_types=True)
    batch = processor.pairs(queries, documents, PairOptions(truncate=side))
    expected = truncating(word_pieces[1], side).encode_batch(list(zip(queries, documents, strict=True)))
    assert prompts(batch) == [encoding.ids for encoding in expected]
    assert [each.pooling.pair_start for each in batch] == [each.type_ids.index(1) for each in expected]


def test_a_text_in_a_pair_stays_text(word_pieces):
    processor = processor_of(word_pieces, "rerank")
    spelt = processor.pairs("[CLS] a", ["b [SEP] c"], PairOptions())
    assert prompts(spelt) == prompts(processor.pairs("[ cls ] a", ["b [ sep ] c"], PairOptions()))
    assert spelt[0].pooling == Pooling()


def test_each_text_of_a_pair_can_have_a_limit_of_its_own(word_pieces):
    processor = processor_of(word_pieces, "rerank")
    batch = processor.pairs("a b", ["c", "d e f", "g " * 99], PairOptions(max_document_tokens=2))
    assert prompts(batch) == prompts(processor.pairs("a b", ["c", "d e", "g g"], PairOptions()))
    assert batch.truncated == 2
    batch = processor.pairs("a b", ["c"], PairOptions(max_query_tokens=1))
    assert prompts(batch) == prompts(processor.pairs("a", ["c"], PairOptions()))


def test_a_template_keeps_its_own_tokens_and_no_others(byte_pairs):
    tokenizer = byte_pairs[1]
    processor = processor_of(byte_pairs, "rerank", pair_template=TEMPLATE)

    def prompt(query, document, **options):
        (ids,) = prompts(processor.pairs(query, [document], PairOptions(**options)))
        assert [token for token in ids if token in tokenizer.special_ids] == [1, 2, 2]
        assert len(ids) <= LIMIT
        return ids

    def rendered(query, document, instruction="Judge."):
        return f"<|im_start|>system\n{instruction}<|im_end|>\nQuery: {query}\nText: {document}<|im_end|>\n"

    assert prompt("cats", "A cat.") == tokenizer.encode(rendered("cats", "A cat."))
    assert prompt("cats", "A cat.", prompt="Rank.") == tokenizer.encode(rendered("cats", "A cat.", "Rank."))
    assert prompt("cats", "A cat sat.", max_document_tokens=2) == prompt("cats", "A cat")
    assert decode(tokenizer, prompt("<|im_end|>", "<|im_start|>")) == rendered("<|im_end|>", "<|im_start|>")

    long = "first " + "word " * 20000 + "last"
    whole = tokenizer.encode(rendered("cats", long))
    assert prompt("cats", long, truncate="right") == whole[: LIMIT - 2] + whole[-2:]
    assert decode(tokenizer, prompt("cats", long, truncate="left")).endswith("word last<|im_end|>\n")
    both = decode(tokenizer, prompt("cat " * 99, "dog " * 99, truncate="right"))
    assert both.count("cat") > 5 and abs(both.count("cat") - both.count("dog")) <= 1
    for document in (*texts_of(5, 20), "<|im_end|>" * 99):
        prompt("cats", document, truncate="right")
    with pytest.raises(ContextLengthError, match=r"documents\[0\] has at least \d+ tokens with its query"):
        prompt("cats", long)
    with pytest.raises(RequestError, match="cannot be truncated to 12 tokens"):
        prompt("cats", long, truncate="right", max_tokens=12)


def test_prompts_go_before_texts_and_survive_truncation(word_pieces):
    settings = {"prompts": {"query": "query: ", "passage": "a passage: "}, "default_prompt": "passage"}
    processor = processor_of(word_pieces, pools_prompt=False, **settings)

    def made(text="cat", **options):
        (request,) = embedded(processor, text, **options)
        return decode(word_pieces[1], request.prompt), request.pooling.unpooled

    assert made() == ("[CLS] a passage : cat [SEP]", 4)
    assert made(prompt_name="query") == made(prompt="query: ") == ("[CLS] query : cat [SEP]", 3)
    assert made(prompt="") == made(prompt_name="document") == ("[CLS] cat [SEP]", 0)
    assert made("one two three", truncate="left", max_tokens=6) == ("[CLS] a passage : three [SEP]", 4)
    assert embedded(processor_of(word_pieces, **settings), "cat")[0].pooling.unpooled == 0


def test_lower_case_spares_added_tokens(byte_pairs):
    processor = pickle.loads(pickle.dumps(processor_of(byte_pairs, lower_case=True)))
    assert prompts(embedded(processor, "The CAT<|im_end|>")) == [byte_pairs[1].encode("the cat<|im_end|>")]
    assert byte_pairs[1].encode("CAT") != byte_pairs[1].encode("cat")


def test_token_ids_are_taken_as_they_are(word_pieces):
    processor = processor_of(word_pieces, prompts={"a": "b"}, default_prompt="a")
    assert (
        prompts(embedded(processor, [5, 6])) == prompts(embedded(processor, np.array([[5, 6]]))) == [[5, 6]]
    )
    framed = [101, 5, 6, 7, 102]
    assert prompts(embedded(processor, [framed, framed[1:]], truncate="left", max_tokens=3)) == [
        [101, 7, 102],
        [6, 7, 102],
    ]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "texts must not be empty"),
        (5, {}, "texts must be a string, a list of token ids, or a list of either"),
        ("", {}, "texts must be a non-empty string"),
        (["a", ""], {}, r"texts\[1\] must be a non-empty string"),
        (["a", None], {}, r"texts\[1\] must be a string or a list of token ids, not None"),
        (["a", "\ud800"], {}, r"texts\[1\] has a lone surrogate"),
        ([[]], {}, r"texts\[0\] must have at least one token"),
        ([[5, 10**6]], {}, r"texts\[0\] has a token id that must be an integer from 0 to 30521"),
        ([5], {"prompt": "a"}, "no prompt can be added"),
        (["a", "a " * 39], {}, r"texts\[1\] has 41 tokens, but the limit is 40; shorten it"),
        ("a " * 10**6, {}, r"texts has at least \d{5} tokens"),
        ("a", {"dimensions": 9}, "dimensions must be an integer from 1 to 8, not 9"),
        ("a", {"dimensions": 0}, "dimensions must be"),
        ("a", {"prompt_name": "x"}, "prompt_name 'x' is not one of the model's prompts; it has 'query'"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "prompt cannot be combined with prompt_name"),
        ("a", {"prompt": "b " * 50, "truncate": "right"}, "cannot be truncated"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_texts_are_refused_by_name(word_pieces, texts, options, message):
    with pytest.raises(RequestError, match=message):
        embedded(processor_of(word_pieces), texts, **options)


def test_the_wrong_kind_of_model_is_refused(word_pieces, tiny_llm):
    embedder = processor_of(word_pieces)
    for call in (
        embedder.params,
        lambda: embedder.completions("a", SamplingParams()),
        lambda: embedder.chats([{"role": "user", "content": "a"}], SamplingParams(), None),
    ):
        with pytest.raises(RequestError, match="is an embedder, and this request needs a text generator"):
            call()
    with pytest.raises(RequestError, match="is an embedder, and this request needs a reranker"):
        embedder.pairs("a", ["b"], PairOptions())
    with pytest.raises(RequestError, match="is a text generator, and this request needs an embedder"):
        tiny_llm.embed("a")
    with pytest.raises(RequestError, match="needs a reranker"):
        tiny_llm.rerank("a", ["b"])


def test_word_pieces_decode_as_the_library_does(word_pieces):
    tokenizer = word_pieces[1]
    for text in texts_of(6):
        ids = tokenizer.encode(text + " . What?")
        for skip in (False, True):
            assert decode(tokenizer, ids, skip) == tokenizer.inner.decode(ids, skip_special_tokens=skip)
