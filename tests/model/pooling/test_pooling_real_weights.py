"""Released embedders and a reranker, against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest

from elinvar import LLM
from elinvar.checkpoint.locate import locate
from tests.support.references import assert_close, cross_encoder, scores, sentence_transformer

pytestmark = pytest.mark.slow

_LICENCE = [
    " ".join(part.split()) for part in (Path(__file__).parents[3] / "LICENSE").read_text().split("\n\n")
]
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "query: the capital of Australia",
    "Der schnelle braune Fuchs springt über den faulen Hund.",
    "東京は日本の首都です。",
    "def add(a, b):\n    return a + b",
    "Rinse the rice, cover it with water, and let it simmer for twelve minutes.",
    "  ok  ",
    *_LICENCE[:3],
    " ".join(_LICENCE * 4)[:4000],  # It is cut to each model's limit.
]


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_vectors(model):
    theirs = sentence_transformer(locate(model).root).encode(TEXTS, batch_size=1)
    assert_close(LLM(model).embed(TEXTS, truncate=True), theirs, 1e-3)
    quantized = LLM(model, quantization="int8").embed(TEXTS, truncate=True)
    lengths = np.linalg.norm(quantized, axis=1) * np.linalg.norm(theirs, axis=1)
    assert ((quantized * theirs).sum(axis=1) / lengths).mean() >= 0.999


def test_scores():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query, *documents = TEXTS
    theirs = cross_encoder(locate(model).root).predict([(query, each) for each in documents], batch_size=1)
    assert_close(scores(LLM(model), query, documents, truncate=True), theirs, 1e-3)
    quantized = scores(LLM(model, quantization="int8"), query, documents, truncate=True)
    assert quantized.argmax() == theirs.argmax() == 0
    assert np.corrcoef(quantized, theirs)[0, 1] >= 0.999
