"""scripts/check-gpu still runs. Its figures are not judged here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Python runs this in each process. The one that runs the stages gets the other tests' interpreter.
QUICKER = """
import os, sys
if "--multiprocessing-fork" in sys.orig_argv and os.environ["TRITON_INTERPRET"] == "1":
    from tests.support.interpreter import quickened
    patches = quickened()
    patches.__enter__()
"""


@pytest.mark.slow
def test_a_failed_stage_is_reported_and_hides_no_later_one(tmp_path):
    broken = tmp_path / "gpu-tiny-whole"
    broken.mkdir()
    (broken / "config.json").write_text("{}")
    (tmp_path / "sitecustomize.py").write_text(QUICKER)
    folders = dict.fromkeys(["ELINVAR_BENCHMARK_DIR", "PYTHONPATH"], str(tmp_path))
    script = Path(__file__).parents[3] / "scripts/check-gpu"
    result = subprocess.run(
        [script, tmp_path / "results", "--tiny", "--stages", "serve", "agreement"],
        env=os.environ | folders | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    written = (tmp_path / "results/results.txt").read_text()
    assert result.returncode == 1 and written == result.stdout
    assert "did not start" in written and "pass  prefill" in written and "FAILED: serve, in" in written
