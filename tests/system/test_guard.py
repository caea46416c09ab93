"""No source outside elinvar.system names anything that only Linux has, or asks which system it is on."""

import ast
import re
from pathlib import Path

import pytest

from tests.support.linux_only import MODULES, linux_only

SOURCE = Path(__file__).parents[2] / "src" / "elinvar"
OLDEST_PYTHON = (3, 11)

QUALIFIED = {f"{module}.{name}" for module in MODULES for name in linux_only(module, OLDEST_PYTHON)}
QUALIFIED |= {"sys.platform", "os.uname", "platform.system", "platform.libc_ver", "psutil.LINUX"}
# These exist on macOS too, where they mean something else, or reach past Python's own checks.
QUALIFIED |= {"os.fsync", "resource.RLIMIT_DATA", "resource.RLIMIT_AS", "ctypes.CDLL", "ctypes.cdll"}
# Of any object.
ATTRIBUTES = {"cpu_affinity", "cpu_num", "io_counters", "ionice", "memory_maps", "rlimit", "ru_maxrss"}
# psutil's fields that every system has.
FIELDS = {"memory_info": {"rss", "vms"}, "virtual_memory": {"total", "available", "used", "free", "percent"}}
TEXT = re.compile(r"(^|\s)/?(proc|sys/\w+|dev/shm)/|^/(proc|sys|dev/shm)$|unix-abstract|\.so(\.\d+)*$|^lo$")


def assumptions(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(ast.Name(owner), name) if f"{owner}.{name}" in QUALIFIED:
                yield f"{owner}.{name}"
            case ast.Attribute(attr=name) if name in ATTRIBUTES:
                yield name
            case ast.Attribute(ast.Call(ast.Attribute(attr=call)), name) if name not in FIELDS.get(
                call, {name}
            ):
                yield name
            case ast.ImportFrom(module, aliases):
                yield from QUALIFIED & {f"{module}.{alias.name}" for alias in aliases}
            case ast.Constant(str(text)) if TEXT.search(text):
                yield text
            case ast.JoinedStr([ast.Constant(text), *_]) if text.startswith("\0"):
                yield "an abstract socket"


def test_only_the_module_for_linux_assumes_it():
    found = {
        str(path.relative_to(SOURCE)): names
        for path in SOURCE.rglob("*.py")
        if (names := set(assumptions(path.read_text())))
    }
    assert found.pop("system/linux.py") >= {"os.memfd_create", "mmap.MADV_HUGEPAGE", "proc/self/cgroup"}
    assert found == {
        "system/__init__.py": {"sys.platform"},
        "system/portable.py": {"os.fsync", "ctypes.CDLL"},
    }


@pytest.mark.parametrize(
    "code",
    [
        "os.eventfd(0)",
        "os.waitid(kind, pid, flags)",
        "from os import sched_getaffinity",
        "select.epoll()",
        "socket.TCP_USER_TIMEOUT",
        "signal.SIGRTMIN",
        "ctypes.CDLL(None).prctl",
        "load('libc.so.6')",
        "psutil.Process().memory_info().data",
        "psutil.Process().cpu_affinity()",
        "open(f'/proc/{pid}/status')",
        "root / 'sys/fs/cgroup'",
        "Path('/dev/shm')",
        "client.bind(f'\\0{name}')",
    ],
)
def test_each_form_is_noticed(code):
    assert len(list(assumptions(code))) == 1
