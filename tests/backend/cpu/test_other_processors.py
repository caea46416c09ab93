"""The kernel sets that this processor cannot run, under emulation. CI must not skip these."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elinvar.backend.cpu import _kernels

ROOT = Path(__file__).parents[3]
ROUNDS = 12

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="these emulate from x86-64"),
    pytest.mark.timeout(900),  # Two of them compile every kernel.
]


def need(present, package):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package}")


def digests(folder, definitions, runner=()):
    flags = [
        f"-D{flag}"
        for flag in ("CMAKE_BUILD_TYPE=Release", "ELINVAR_CHECK_ONLY=ON", "ELINVAR_WERROR=ON", *definitions)
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    printed = subprocess.check_output([*runner, folder / "check_kernels", str(ROUNDS)], text=True)
    return {name: int(digest) for name, digest in map(str.split, printed.splitlines())}


@pytest.mark.slow
def test_neon_gives_the_bits_of_x86(tmp_path):
    need(
        shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64"),
        "g++-aarch64-linux-gnu and qemu-user",
    )
    cross = [
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ]
    found = digests(tmp_path, cross, ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"])
    assert found == dict.fromkeys(["neon", "scalar"], _kernels.arithmetic_digest("scalar", ROUNDS))


@pytest.mark.slow
@pytest.mark.skipif(
    "avx512" in _kernels.supported_sets() and not os.environ.get("ELINVAR_TEST_SIMDE"),
    reason="AVX-512 runs natively here",
)
def test_avx512_over_simde_gives_the_scalar_bits(tmp_path):
    need(Path("/usr/include/simde").exists(), "libsimde-dev")
    assert digests(tmp_path, ["ELINVAR_EMULATE_AVX512=ON"])["avx512"] == _kernels.arithmetic_digest(
        "scalar", ROUNDS
    )


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "sets"), [("Nehalem", ["scalar"]), ("Haswell", ["avx2", "scalar"])])
def test_older_x86_processors_run_the_same_module(processor, sets):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    script = (
        "import _kernels as k; print([(name, k.arithmetic_digest(name, 1)) for name in k.supported_sets()])"
    )
    command = ["qemu-x86_64", "-cpu", processor, os.path.realpath(sys.executable), "-S", "-c", script]
    printed = subprocess.check_output(
        command, text=True, cwd=Path(_kernels.__file__).parent, stderr=subprocess.DEVNULL
    )
    assert printed.strip() == str([(name, _kernels.arithmetic_digest("scalar", 1)) for name in sets])
