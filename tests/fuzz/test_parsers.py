"""A short, seeded run of each fuzzer, and the kinds of input that longer runs have found."""

import gzip
import io
import random
import struct

import pytest

from elinvar import LLM, SetupError
from elinvar.tools.batch.reading import rows
from tests.fuzz import batch_rows, gguf_headers, replies

LLAMA = gguf_headers.MODELS[0]


def mutated(rng, seeds, words):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        other = rng.choice(seeds)
        start = rng.randrange(len(other))
        new = rng.choice([rng.randbytes(1), rng.choice(words), other[start : start + rng.randint(1, 20)]])
        replaced = rng.choice([len(new), len(new), rng.randint(0, 8)])
        data[at : at + replaced] = new
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


@pytest.mark.slow
@pytest.mark.parametrize("target", [batch_rows, gguf_headers, replies], ids=lambda target: target.__name__)
def test_mutated_inputs(target):
    rng = random.Random(0)
    seeds = list(target.seeds())
    for _ in range(500):
        target.check(mutated(rng, seeds, target.WORDS))


def test_the_unchanged_headers_give_answers():
    assert all(map(gguf_headers.check, gguf_headers.seeds()))


def overwritten(after, skipped, new):
    """A header with `new` in place of the bytes that lie `skipped` bytes after the name `after`."""
    data = gguf_headers.header(*LLAMA)
    at = data.index(after) + len(after) + skipped
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            (b"token_type", 8, struct.pack("<Q", 1 << 60)),
            "a count of .* in the key 'tokenizer.ggml.token_type'",
        ),
        ((b"token_type", 8, struct.pack("<Q", 1 << 20)), "the end of the file"),
        ((b"token_type", 4, struct.pack("<IQ", 9, 1) * 20), "nested too deeply"),
        ((b"architecture", 4, struct.pack("<Q", 1 << 40)), "a header of over"),
        ((b"architecture", 12, b"\xff"), "not UTF-8"),
        ((b"architecture", 0, b"\x63"), "unknown value type 99"),
        ((b"GGUF", 0, struct.pack(">I", 3)), "big-endian"),
        ((b"attn_q.weight", 0, struct.pack("<I", 1 << 30)), "dimensions, in the tensor"),
        ((b"attn_q.weight", 4, struct.pack("<Q", 0)), "the shape"),
        ((b"attn_q.weight", 4, struct.pack("<QQ", 1 << 32, 1 << 32)), "ends after the file"),
        ((b"attn_q.weight", 20, b"\xc8"), "unknown type 200"),
        ((b"attn_q.weight", 24, b"\x01"), "is not aligned"),
        ((b"rope_freqs.weight", 12, b"\x1a"), "not a short vector of floats"),
    ],
)
def test_a_damaged_header_is_named(tmp_path, damage, cause):
    with pytest.raises(SetupError, match=cause):
        LLM(gguf_headers.write_file(tmp_path / "model.gguf", overwritten(*damage)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llama.block_count": 1 << 24}, "block_count is 16,777,216"),
        ({"llama.embedding_length": 1 << 24}, "key_length is 8,388,608"),
        ({"llama.attention.head_count": 0}, "head_count is missing"),
        ({"llama.attention.head_count": 64}, "head_count is over"),
        ({"llama.attention.head_count": [2]}, "head_count is not a size"),
        ({"general.architecture": ["llama"]}, "GGUF is read only for"),
        ({"general.alignment": 3}, "not a power of two"),
        ({"split.no": 1}, "a later part"),
        ({"tokenizer.ggml.tokens": 1}, "tokens is not an array of str"),
        ({"tokenizer.ggml.tokens": ["a" * 5000] * 8}, "a token of over"),
        ({"tokenizer.ggml.scores": None}, "scores is missing"),
        ({"tokenizer.ggml.scores": [0.0]}, "has 1 items, for 8 tokens"),
        ({"tokenizer.ggml.bos_token_id": 8}, "bos_token_id is not one of its 8 tokens"),
    ],
)
def test_wrong_metadata_is_named(tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        LLM(gguf_headers.write_file(tmp_path / "model.gguf", gguf_headers.header(*LLAMA, changes)))


def test_a_damaged_gzip_stream_is_named():
    data = gzip.compress(b'"a"\n' * 100)
    with pytest.raises(SetupError, match="cannot be read"):
        batch_rows.read(io.BytesIO(data[:10] + b"\xff" + data[11:]))


@pytest.mark.parametrize("start", [b'"a"\n"', b'["a",\n"', b"a\n", b"id,prompt\n1,"])
@pytest.mark.parametrize("letter", [b"a", b"\\"])
def test_a_row_without_an_end_is_not_read_whole(monkeypatch, start, letter):
    monkeypatch.setattr(rows, "MAX_ROW", 1000)
    file = io.BytesIO(start + letter * (1 << 20))
    with pytest.raises(SetupError, match="over 1,000 characters, on line 2"):
        batch_rows.read(file)
    assert file.tell() < 1 << 18


def test_an_array_whose_first_line_ends_with_an_inner_bracket():
    found = batch_rows.read(io.BytesIO(b'[{"prompt": "]", "stop": ["a"]\n}, "b"]'))
    assert [row.canonical for row in found] == [b'{"prompt": "]", "stop": ["a"]}', b'"b"']
