"""scripts/check-gpu still runs. Its figures are not judged here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_a_failed_stage_is_reported_and_hides_no_later_one(tmp_path):
    broken = tmp_path / "gpu-tiny-whole"
    broken.mkdir()
    (broken / "config.json").write_text("{}")
    script = Path(__file__).parents[3] / "scripts/check-gpu"
    result = subprocess.run(
        [script, tmp_path / "results", "--tiny", "--stages", "serve", "agreement"],
        env=os.environ | {"PYTHON": sys.executable, "ELINVAR_BENCHMARK_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    written = (tmp_path / "results/results.txt").read_text()
    assert result.returncode == 1 and written == result.stdout
    assert "did not start" in written and "pass  prefill" in written and "FAILED: serve, in" in written
