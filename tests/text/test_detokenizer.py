import random

import pytest
import tokenizers

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.text.detokenizer import Detokenizer, decode
from elinvar.text.stops import StopScanner
from elinvar.text.tokenizer import Tokenizer
from tests.support import spm, tiny

TEXT = "The  function returns 日本語 and 🙂🙃,\n  indented é"


@pytest.fixture(scope="module")
def sentencepiece_pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    processor = spm.train(folder)
    tiny.edit_json(folder / "config.json")
    return Tokenizer(ModelFolder(folder)), processor


def test_byte_level_pieces_join_to_the_librarys_decoding(small_model):
    folder = locate(small_model)
    ours, theirs = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(1000):
        ids = [rng.randrange(rng.choice([260, 49152])) for _ in range(rng.randint(0, 12))]
        skip = rng.random() < 0.5
        assert decode(ours, ids, skip) == theirs.decode(ids, skip)
    assert decode(ours, ours.encode(TEXT)) == TEXT


def test_sentencepiece_pieces_join_to_sentencepieces_decoding(sentencepiece_pair):
    tokenizer, processor = sentencepiece_pair
    rng, space = random.Random(0), processor.piece_to_id("<0x20>")
    for _ in range(1000):
        ids = [rng.randrange(3, 600) for _ in range(rng.randint(1, 12))]
        if ids[0] != space:
            assert decode(tokenizer, ids) == processor.decode(ids)


def test_a_continuation_loses_and_gains_no_space(sentencepiece_pair):
    tokenizer, processor = sentencepiece_pair
    ids = [processor.bos_id(), *processor.encode(TEXT)]
    for cut in range(1, len(ids)):
        prompt = processor.decode(ids[:cut])
        if "\N{REPLACEMENT CHARACTER}" not in prompt:
            detokenizer = Detokenizer(tokenizer, True, ids[:cut])
            assert prompt + "".join(map(detokenizer.push, ids[cut:])) == TEXT


def test_a_text_that_writes_bos_itself_gets_only_one(sentencepiece_pair):
    tokenizer, processor = sentencepiece_pair
    for text in ("hello", "<s>hello"):
        assert tokenizer.encode(text).count(processor.bos_id()) == 1


@pytest.mark.parametrize("keep_stop", [False, True])
def test_stops_are_found_alike_however_the_text_is_cut(keep_stop):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randint(0, 14)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        matches = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
        end, start, expected = min(matches, default=(len(text), len(text), None))

        scanner, sent, found, at = StopScanner(stops, keep_stop), "", None, 0
        while at < len(text) and found is None:
            size = rng.randint(0, 4)
            piece, found = scanner.push(text[at : at + size])
            sent, at = sent + piece, at + size
        assert (sent + scanner.flush(), found) == (text[: end if keep_stop else start], expected)


def test_only_what_could_become_a_stop_is_held_back():
    scanner = StopScanner(["END"], keep_stop=False)
    assert [scanner.push(text)[0] for text in ("the E", "N", "emy")] == ["the ", "", "ENemy"]
