"""JSON that is written in pieces equals JSON that is written at once."""

import json
import random

from elinvar.server.serializing import CHUNK_BYTES, Encoded, chunks, encode, json_pieces, lazy, scalars


def draw(rng, depth):
    """A plain value, and an equal one with lazy parts."""
    kind = rng.choice(["scalar", "encoded", "scalars", "list", "lazy", "dict"][: 6 if depth else 3])
    if kind == "scalars":
        numbers = list(range(rng.choice([0, 1, 1024, 1025, 2049])))
        return numbers, scalars(iter(numbers), len(numbers))
    if kind in ("scalar", "encoded"):
        value = rng.choice([None, 0.1, 'é"\n', "a" * (CHUNK_BYTES + 1)])
        return value, Encoded(value) if kind == "encoded" else value
    pairs = [draw(rng, depth - 1) for _ in range(rng.randrange(4))]
    plain, lazier = [each for each, _ in pairs], [each for _, each in pairs]
    if kind == "dict":
        return dict(zip('a"é', plain, strict=False)), dict(zip('a"é', lazier, strict=False))
    return plain, lazy(iter(lazier), len(lazier)) if kind == "lazy" else lazier


def test_pieces_join_to_the_same_bytes():
    for seed in range(300):
        plain, lazier = draw(random.Random(seed), 3)
        written = b"".join(chunks(json_pieces(lazier)))
        assert written == encode(plain) and json.loads(written) == plain


def test_items_are_made_only_as_they_are_written():
    items = iter(range(10**9))
    first = next(chunks(json_pieces({"a": [{"b": scalars(items, 10**9)}]})))
    assert first.startswith(b'{"a":[{"b":[0,1,2,') and next(items) < CHUNK_BYTES
