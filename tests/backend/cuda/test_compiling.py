"""Every kernel compiles for Ampere and Hopper at real models' shapes, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import elinvar

pytest.importorskip("triton")

HOPPER_ONLY = {"multiply_blocks"}


def launched_kernels():
    source = "".join(path.read_text() for path in Path(elinvar.__file__).parent.glob("backend/cuda/**/*.py"))
    return set(re.findall(r"launching\.launch\(\s*(?:\w+\.)*(\w+)", source))


@pytest.mark.slow
@pytest.mark.timeout(3600)  # In .ci/run it gets only the time that other tests leave, so it may end last.
@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_and_fit(architecture, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.backend.cuda.compile_all", str(architecture), "--brief", "--json"],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["faults"]] == []
    assert result.returncode == 0, result.stderr
    unused = HOPPER_ONLY if architecture < 90 else set()
    assert {kernel["kernel"] for kernel in kernels} == launched_kernels() - unused
    # Products of these types must be on tensor cores, so they must have been recognized.
    assert {"bf16", "f16", "i8"} <= {dtype for kernel in kernels for dtype in kernel["products"]}
