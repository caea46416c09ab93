"""A sample of each stored format, as release 16785a5 wrote it. Every later release must open them.

A sample never changes. When a format gets a new version, `python -m tests.release.test_formats NAME`
writes a set with the installed Elinvar into stored/NAME, and these tests take it up beside the others.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from elinvar import LLM, SamplingParams
from tests.support import seeded
from tests.support.fingerprints import base_of
from tests.support.server import run, serving

STORED = Path(__file__).with_name("stored")
# Windows, norms of every kind and a tied head in one; experts and dense layers in the other.
CONVERTED = {"gemma3_text": "int4", "qwen3_moe": "int8"}
LAYERS = 3
HELLO = [{"role": "user", "content": "Hello"}]
ROWS = [
    "a bare prompt that is longer than the window of the model, by some way",
    {"id": 7, "prompt": "one", "n": 2, "logprobs": 1},
    {"prompt": "bad", "top_p": 9},
    {"messages": HELLO, "logprobs": True, "top_logprobs": 2},
    {"custom_id": "x", "url": "/v1/completions", "body": {"prompt": "two", "seed": 1, "logprobs": 0}},
    "the last row",
]


@pytest.fixture(params=sorted(STORED.glob("*")), ids=lambda folder: folder.name)
def stored(request):
    return request.param


def source(folder, family):
    """The first layers of a seeded checkpoint."""
    file = seeded.write_checkpoint(folder, family, num_hidden_layers=LAYERS) / "model.safetensors"
    later = tuple(f"model.layers.{index}." for index in range(LAYERS, seeded.LAYERS))
    save_file({name: tensor for name, tensor in load_file(file).items() if not name.startswith(later)}, file)
    return folder


def behaviour(llm):
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(ROWS[0], params)
    return [base_of(llm.fingerprint), [[each.token_id, each.logprob] for each in output.outputs[0].logprobs]]


def batch(stored, output):
    # Each result names the model as it was given, so the path is relative.
    flags = ["--output", output, "--max-tokens", 5, "--seed", 3, "--top-k", 50]
    result = run("batch", "gemma3_text", "batch-input.jsonl", *flags, cwd=stored)
    assert result.returncode == 0, result.stderr


def audit(stored, *flags):
    with serving(stored / "qwen3_moe", "--served-model-name", "sample") as server:
        result = run("audit", server.url, "--check", "stream", "--json", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    return {check["check"]: check for check in json.loads(result.stdout)["checks"]}


@pytest.mark.parametrize("family", CONVERTED)
def test_a_converted_model_gives_the_bits_that_it_gave_and_those_of_its_source(stored, family, tmp_path):
    expected = json.loads((stored / "answers.json").read_text())[family]
    converted = LLM(stored / family)
    original = LLM(source(tmp_path, family), quantization=CONVERTED[family])
    assert behaviour(converted) == behaviour(original) == expected
    assert converted.fingerprint == original.fingerprint


def test_a_half_finished_batch_resumes_to_the_bytes_of_the_whole_run(stored, tmp_path):
    output = shutil.copy(stored / "batch-half.jsonl", tmp_path)
    batch(stored, output)
    assert Path(output).read_bytes() == (stored / "batch-whole.jsonl").read_bytes()


def test_an_audit_record_loads_and_compares_equal(stored):
    finding = audit(stored, "--against", stored / "audit.json")["record"]
    assert finding["verdict"] == "pass"
    assert finding["evidence"].startswith("12 answers had the same tokens and log-probabilities")


def write_samples(folder):
    folder.mkdir(parents=True)
    for family, quantization in CONVERTED.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = source(Path(scratch), family)
            run("convert", model, "--output", folder / family, "--quantization", quantization, check=True)
    answers = {family: behaviour(LLM(folder / family)) for family in CONVERTED}
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")

    (folder / "batch-input.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    batch(folder, "batch-whole.jsonl")
    lines = (folder / "batch-whole.jsonl").read_bytes().splitlines(keepends=True)
    # What a run leaves when it is killed in the middle of its fourth line.
    (folder / "batch-half.jsonl").write_bytes(b"".join(lines[:3]) + lines[3][:100])

    audit(folder, "--save", folder / "audit.json")


if __name__ == "__main__":
    write_samples(STORED / sys.argv[1])
