"""What a user gets: a wheel, built from the source archive, audited, and installed in a new environment.

Clang builds it, since every other test runs on GCC's build. The two must give the same bits.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.environments import ROOT, environment_with_elinvar
from tests.support.server import serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="builds a manylinux wheel"),
    pytest.mark.timeout(1800),
]

UV = [sys.executable, "-m", "uv", "--quiet"]
PINS = [
    "tests/release/test_golden.py",
    "tests/release/test_adapter_bits.py",
    "tests/release/test_families.py",
    "tests/release/test_poolers.py",
    "tests/release/test_quantized_files.py::test_new_arithmetic_keeps_its_bits",
]
# Runs pytest in a process that has loaded a module of Clang's. A compiler signs what it builds.
PYTEST_ON_CLANG = """
import pathlib, sys, pytest
from elinvar.backend.cpu import _kernels
assert b"clang version" in pathlib.Path(_kernels.__file__).read_bytes(), _kernels.__file__
sys.exit(pytest.main())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Optimized, with warnings as errors, and repaired by auditwheel."""
    if not shutil.which("clang++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's clang")
    folder = tmp_path_factory.mktemp("dist")
    # uv builds the wheel from the source archive, which therefore must be complete.
    build = [*UV, "build", ROOT, "--out-dir", folder, "-Ccmake.define.ELINVAR_WERROR=ON"]
    build.append("-Cinstall.strip=false")  # The linker has stripped it, and LLVM's strip drops the signature.
    subprocess.run(build, env=os.environ | {"CXX": "clang++"}, check=True)
    (built,) = folder.glob("*.whl")
    # Only grafting a library needs patchelf, and Debian 12's is too old for auditwheel.
    repair = ["repair", built, "--wheel-dir", folder / "repaired", "--patcher", "none"]
    subprocess.run([sys.executable, "-m", "auditwheel", *repair], check=True)
    (repaired,) = (folder / "repaired").glob("*.whl")
    return repaired


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The folder of a new environment with the wheel and its dependencies, none of them built here."""
    folder = tmp_path_factory.mktemp("env")
    venv.create(folder, symlinks=True)
    install = [*UV, "pip", "install", "--python", folder / "bin/python", "--only-binary", ":all:", wheel]
    subprocess.run(install, env=os.environ | without_compilers(folder), check=True)
    return folder


def without_compilers(environment):
    """Variables under which only the environment's own programs and packages are found."""
    programs = str(environment / "bin")
    assert not any(shutil.which(name, path=programs) for name in ("cc", "c++", "cmake", "ninja"))
    return {"PATH": programs, "PYTHONPATH": ""}


def test_the_wheel_is_manylinux_and_holds_the_package_and_one_module(wheel):
    platforms = wheel.stem.rpartition("-")[2].split(".")
    assert all(re.fullmatch(rf"manylinux\w+_{platform.machine()}", each) for each in platforms), platforms

    with zipfile.ZipFile(wheel) as archive:
        names = {each.filename for each in archive.infolist() if not each.is_dir()}
    names = {name for name in names if ".dist-info/" not in name}
    (module,) = [name for name in names if ".so" in Path(name).suffixes]
    assert module.startswith("elinvar/backend/cpu/_kernels.")
    sources = [path for path in (ROOT / "src/elinvar").rglob("*") if path.is_file()]
    sources = [path for path in sources if path.suffix not in (".pyc", ".so")]
    assert names - {module} == {str(path.relative_to(ROOT / "src")) for path in sources}


def test_it_serves_outside_the_checkout_without_a_compiler_or_torch(
    installed, tmp_path, monkeypatch, tiny_model, tiny_server
):
    packages = {path.name.partition("-")[0] for path in installed.glob("lib/*/site-packages/*.dist-info")}
    assert "elinvar" in packages
    assert not packages & {"torch", "transformers"}

    monkeypatch.chdir(tmp_path)
    command = [installed / "bin/elinvar"]
    with serving(tiny_model, command=command, env=without_compilers(installed)) as server:
        body = {"seed": 1, "max_tokens": 20, "logprobs": True}
        assert server.chat("Hello", **body)["choices"] == tiny_server.chat("Hello", **body)["choices"]


def test_clangs_module_gives_the_pinned_bits(installed, tmp_path):
    (module,) = installed.glob("lib/*/site-packages/elinvar/backend/cpu/_kernels*.so")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    python = environment_with_elinvar(tmp_path / "env", module, borrowed)
    command = [python, "-c", PYTEST_ON_CLANG, "--quiet", "-p", "no:cacheprovider", *PINS]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ""}).returncode == 0
