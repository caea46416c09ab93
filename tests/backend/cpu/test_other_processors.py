"""The kernel sets that this processor cannot run, under emulation. CI must not skip these."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from elinvar.backend.cpu import _kernels

ROOT = Path(__file__).parents[3]
ROUNDS = 12
CPUID = b"\x0f\xa2"
UD2 = b"\x0f\x0b"  # It always traps.
EVEX = b"\x62"  # How AVX-512's instructions begin.

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="these emulate from x86-64"),
    pytest.mark.timeout(900),  # Two of them compile every kernel.
]


def need(present, package):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package}")


def build(folder):
    subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    return folder / "check_kernels"


def configure(folder, definitions):
    common = ["CMAKE_BUILD_TYPE=Release", "ELINVAR_CHECK_ONLY=ON", "ELINVAR_WERROR=ON"]
    flags = [f"-D{flag}" for flag in (*common, *definitions)]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *flags], check=True)


def digests(*command):
    printed = subprocess.check_output(list(map(str, command)), text=True)
    return {name: int(digest) for name, digest in map(str.split, printed.splitlines())}


def arm_digests(processor, *command):
    return digests("qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", *command)


@pytest.fixture(scope="module")
def expected():
    return _kernels.arithmetic_digest("scalar", ROUNDS)


@pytest.fixture(scope="module")
def arm_check(tmp_path_factory):
    """`check_kernels`, built for Arm by GCC."""
    need(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    need(shutil.which("qemu-aarch64"), "qemu-user")
    folder = tmp_path_factory.mktemp("arm")
    cross = [
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "CMAKE_EXPORT_COMPILE_COMMANDS=ON",
    ]
    configure(folder, cross)
    return shutil.copy(build(folder), folder / "check_by_gcc")


@pytest.mark.slow
def test_arm_without_i8mm_gives_the_bits_of_x86(arm_check, expected):
    assert arm_digests("neoverse-n1", arm_check, ROUNDS) == {"neon": expected, "scalar": expected}


@pytest.mark.slow
def test_i8mm_is_preferred_and_gives_the_bits_of_x86(arm_check, expected):
    assert list(arm_digests("max", arm_check, 0)) == ["i8mm", "neon", "scalar"]
    assert arm_digests("max", arm_check, ROUNDS, "i8mm") == {"i8mm": expected}


@pytest.mark.slow
def test_i8mm_gives_them_when_clang_compiles_it(arm_check, expected):
    """Macs use Clang. Only this set's objects are replaced, since a whole build takes minutes."""
    need(shutil.which("clang++"), "clang")
    folder = arm_check.parent
    commands = [entry["command"] for entry in json.loads((folder / "compile_commands.json").read_text())]
    chosen = [shlex.split(command) for command in commands if "-DELINVAR_ISA=i8mm" in command]
    for _, *flags in chosen:
        subprocess.run(["clang++", "--target=aarch64-linux-gnu", *flags], cwd=folder, check=True)
    program = build(folder)
    assert b"clang version" in program.read_bytes()
    assert arm_digests("max", program, ROUNDS, "i8mm") == {"i8mm": expected}


@pytest.mark.slow
@pytest.mark.skipif(
    "avx512" in _kernels.supported_sets() and not os.environ.get("ELINVAR_TEST_SIMDE"),
    reason="AVX-512 runs natively here",
)
def test_avx512_over_simde_gives_the_scalar_bits(tmp_path, expected):
    need(Path("/usr/include/simde").exists(), "libsimde-dev")
    configure(tmp_path, ["ELINVAR_EMULATE_AVX512=ON", "ELINVAR_UNUSED_ISAS=avx_vnni;avx2;scalar"])
    assert digests(build(tmp_path), ROUNDS) == {"avx512": expected}


class Instruction(NamedTuple):
    offset: int  # In the file.
    code: bytes
    text: str


@pytest.fixture(scope="module")
def instructions():
    """The installed module's cpuids and dot products, and whatever has AVX-512's encoding."""
    need(shutil.which("objdump"), "binutils")
    command = ["objdump", "--disassemble", "--section=.text", "--file-offsets", "--insn-width=15"]
    listing = subprocess.check_output([*command, _kernels.__file__], text=True)
    address, offset = re.search(r"^(\w+) <.*> \(File Offset: (\w+)\):", listing, re.MULTILINE).groups()
    shift = int(offset, 16) - int(address, 16)
    lines = re.findall(r"^ *(\w+):\t((?:62|0f a2|c4 .. .. 50) [^\t]*)\t(.*)", listing, re.MULTILINE)
    return [Instruction(int(at, 16) + shift, bytes.fromhex(code), text) for at, code, text in lines]


@pytest.mark.slow
def test_avx_vnni_needs_no_avx512(instructions):
    """The module has no symbols, so the set's code is known by its dot products, which are 256 bits wide."""
    dots = [each.offset for each in instructions if "vpdpbusd" in each.text and "ymm" in each.text]
    assert dots
    within = [each for each in instructions if dots[0] <= each.offset <= dots[-1]]
    assert [each.text for each in within if each.code.startswith(EVEX)] == []


@pytest.mark.slow
@pytest.mark.skipif("avx_vnni" in _kernels.supported_sets(), reason="AVX-VNNI runs natively here")
@pytest.mark.skipif("avx2" not in _kernels.supported_sets(), reason="all else must run natively")
def test_avx_vnni_is_found_and_gives_the_scalar_bits(tmp_path, instructions, expected):
    """The installed module runs, with only cpuid and vpdpbusd done in software."""
    module = bytearray(Path(_kernels.__file__).read_bytes())
    for each in instructions:
        if each.code == CPUID:
            module[each.offset : each.offset + len(CPUID)] = UD2
    (tmp_path / Path(_kernels.__file__).name).write_bytes(module)
    source = Path(__file__).with_name("emulate_avx_vnni.cpp")
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", tmp_path / "emulator.so"], check=True)
    script = f"""
import ctypes, json
emulator = ctypes.CDLL("./emulator.so")
import _kernels
digest = _kernels.arithmetic_digest("avx_vnni", {ROUNDS})
print(json.dumps([_kernels.supported_sets(), digest, emulator.count_replaced()]))
"""
    printed = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path)
    sets, digest, replaced = json.loads(printed)
    assert sets[-3:] == ["avx_vnni", "avx2", "scalar"]
    assert digest == expected
    assert replaced > 0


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
