"""A converted embedder and reranker, and a half-finished batch of vectors, which every release must open.

A sample never changes. `python -m tests.release.test_pooler_formats NAME` writes a set into
stored-poolers/NAME.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from elinvar import LLM
from tests.support import encoders
from tests.support.encoders import HIDDEN, NORMALIZE, dense, pooling
from tests.support.server import run

STORED = Path(__file__).with_name("stored-poolers")
TEXTS = ["the cat", "a dog is one of two", "one"]


@pytest.fixture(params=sorted(STORED.glob("*")), ids=lambda folder: folder.name)
def stored(request):
    return request.param


def behaviour(folder):
    embedder = LLM(folder / "embedder", threads=1)
    reranker = LLM(folder / "reranker", threads=1, max_model_len=320)
    return {
        embedder.fingerprint: embedder.embed(TEXTS).tolist(),
        reranker.fingerprint: [[each.index, each.score] for each in reranker.rerank("cat", TEXTS)],
    }


def batch(stored, output):
    run("batch", "embedder", "batch-input.jsonl", "--output", output, cwd=stored, check=True)


def test_converted_models_give_the_bits_that_they_gave(stored):
    assert behaviour(stored) == json.loads((stored / "answers.json").read_text())


def test_a_half_finished_batch_resumes_to_the_bytes_of_the_whole_run(stored, tmp_path):
    output = shutil.copy(stored / "batch-half.jsonl", tmp_path)
    batch(stored, output)
    assert Path(output).read_bytes() == (stored / "batch-whole.jsonl").read_bytes()


def write_samples(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        modules = [pooling("mean"), dense(HIDDEN, 8), NORMALIZE]
        embedder = encoders.write_embedder(Path(scratch, "embedder"), modules=modules)
        run("convert", embedder, "--output", folder / "embedder", "--quantization", "int8", check=True)
        reranker = encoders.write_causal_reranker(Path(scratch, "reranker"))
        flags = ["--quantization", "int4", "--task", "rerank"]
        run("convert", reranker, "--output", folder / "reranker", *flags, check=True)
    (folder / "answers.json").write_text(json.dumps(behaviour(folder)) + "\n")

    (folder / "batch-input.jsonl").write_text("".join(json.dumps(text) + "\n" for text in TEXTS))
    batch(folder, "batch-whole.jsonl")
    first, second, _ = (folder / "batch-whole.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "batch-half.jsonl").write_bytes(first + second[:100])


if __name__ == "__main__":
    write_samples(STORED / sys.argv[1])
