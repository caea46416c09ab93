"""Every kernel compiles for Ampere and Hopper, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import elinvar

pytest.importorskip("triton")

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
"""The most that one thread block may have."""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_kernels_compile_and_fit(architecture, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backend.cuda.compile_all", str(architecture)]
    kernels = [
        json.loads(line)
        for line in subprocess.check_output(command, env=env, cwd=Path(__file__).parents[3]).splitlines()
    ]
    source = "".join(path.read_text() for path in Path(elinvar.__file__).parent.glob("backend/cuda/**/*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(
        re.findall(r"\.launch\(\s*(?:\w+\.)?(\w+)", source)
    )
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture] and not kernel["atomics"], kernel
        if kernel["kernel"] in ("multiply", "attend_parts") and kernel["weights"] != "*fp32":
            assert kernel["tensor_cores"], kernel
