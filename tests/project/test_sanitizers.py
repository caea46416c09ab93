"""The C++ module, built with ASan and UBSan, under the back end's tests and whole models."""

import os
import random
import subprocess
import sys

import nanobind
import pytest

from elinvar.backend.cpu import _kernels
from tests.engine.test_invariance import CONTEXT, alone, random_workload, with_llm
from tests.support.environments import ROOT, environment_with_elinvar

TESTS = [
    "tests/backend/cpu/test_adapters.py",
    "tests/backend/cpu/test_arithmetic.py",
    "tests/backend/cpu/test_bindings.py",
    "tests/backend/cpu/test_blocks.py",
    "tests/backend/cpu/test_encoder_ops.py",
    "tests/backend/cpu/test_many_threads.py",
    "tests/backend/cpu/test_sampler.py",
    "tests/backend/test_cache_groups.py",
    "tests/backend/test_graph.py",
    "tests/release/test_golden.py::test_tiny_model",
    "tests/release/test_quantized_files.py::test_new_arithmetic_keeps_its_bits",
    "tests/project/test_sanitizers.py::test_a_small_mixed_workload",
]
# Sixty rounds of the scalar kernels would take minutes. Every back end runs one round when it starts.
CHOSEN = "not cuda and not test_every_set_equals_the_scalar_one and not test_a_model_divided"


@pytest.mark.slow
def test_a_small_mixed_workload(tiny_model):
    """Small enough for the sanitized module, which is many times slower."""
    workload = random_workload(random.Random(0), 6)
    recipe = {"quantization": "int8", "max_model_len": CONTEXT}
    options = {"threads": 2, "kv_cache_tokens": CONTEXT, "max_num_batched_tokens": 33, "speculate": "ngram"}
    assert with_llm(tiny_model, recipe | options, workload)[0] == alone(tiny_model, recipe, workload)


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's libraries")
@pytest.mark.timeout(1800)
def test_the_sanitizers_find_nothing(tmp_path):
    definitions = [
        "-DELINVAR_SANITIZE=ON",
        "-DCMAKE_CXX_COMPILER=g++",
        "-DELINVAR_UNUSED_ISAS=" + ";".join({"avx512", "avx_vnni", "i8mm"} - set(_kernels.supported_sets())),
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind.cmake_dir()}",
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path / "build", *definitions], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build", "--parallel", str(os.cpu_count())], check=True)
    (module,) = (tmp_path / "build").glob("_kernels*.so")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    python = environment_with_elinvar(tmp_path / "env", module, borrowed)

    # A report goes to a file, since a worker that it kills would be restarted without a test failing.
    reports = f"log_path={tmp_path}/report"
    env = {
        # ASan must be loaded before Python, and needs C++'s library by then to follow a throw.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": f"{reports}:detect_leaks=0",  # Python does not free everything when it ends.
        "UBSAN_OPTIONS": f"{reports}:print_stacktrace=1",
        "PYTHONPATH": "",
    }
    command = [python, "-m", "pytest", "--capture=sys", "-p", "no:cacheprovider", "-k", CHOSEN, *TESTS]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env)
    assert [report.read_text() for report in tmp_path.glob("report.*")] == []
    assert done.returncode == 0
