"""The example and the audit, on one server with a real chat model, embedder and reranker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import run, serving

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "ask_folder.py"
NOTES = {
    "boats/ferry.md": "The ferry is painted green.\r\n\r\nThe first ferry leaves the harbour at seven.",
    "bakery.txt": "The bakery opens at nine.\n\nIt sells rye bread and plum cake.",
    "numbers.txt": "7,3;" * 400,
}


@pytest.fixture(scope="module")
def server(small_model):
    others = ["embed=sentence-transformers/all-MiniLM-L6-v2", "rerank=cross-encoder/ms-marco-MiniLM-L6-v2"]
    with serving(f"chat={small_model}", *others, "--quantization", "int8") as started:
        yield started


def test_the_example_answers_from_the_right_file(server, tmp_path):
    (tmp_path / "boats").mkdir()
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, EXAMPLE, tmp_path, "When does the first ferry leave?", "--url", server.url]
    *answer, sources = subprocess.check_output(command, text=True).splitlines()
    assert "seven" in answer[0] and sources.startswith("Sources: boats/ferry.md")


@pytest.mark.parametrize("model", ["embed", "rerank"])
def test_vectors_and_scores_pass_the_audit(server, model):
    done = run("audit", server.url, "--model", model, "--json")
    verdicts = {check["check"]: check["verdict"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, verdicts) == (0, dict.fromkeys(["batch", "order", "load"], "pass"))
