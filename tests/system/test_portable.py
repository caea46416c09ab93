"""The portable path's own functions, with stand-ins for what only macOS has."""

import ctypes
import fcntl
import inspect
import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from elinvar import system
from elinvar.system import linux, portable


def interface(module):
    """Each constant's name, and each function's signature."""
    return {
        name: inspect.signature(value) if callable(value) else None
        for name, value in vars(module).items()
        if name[0] != "_" and (name.isupper() or getattr(value, "__module__", "").startswith("elinvar"))
        if not inspect.isclass(value)
    }


def test_both_paths_have_the_whole_interface():
    assert interface(linux) == interface(portable) == interface(system)
    assert {"usable_cores", "running_on", "CAN_LIMIT_MEMORY"} < set(interface(system))


def test_there_are_no_nodes_and_no_thread_is_placed(monkeypatch):
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    with portable.running_on({0}):
        assert portable.numa_nodes() == []


@pytest.mark.parametrize(("fastest", "physical", "cores"), [(8, 12, 8), (None, 12, 12), (None, None, 24)])
def test_cores_are_the_fastest_kind_that_the_system_names(monkeypatch, fastest, physical, cores):
    integer, length = ctypes.c_int, ctypes.c_size_t

    @ctypes.CFUNCTYPE(integer, ctypes.c_char_p, *map(ctypes.POINTER, (integer, length, integer)), length)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name != b"hw.perflevel0.physicalcpu" or size[0] != 4 or not fastest:
            return -1
        value[0] = fastest
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 24 if logical else physical)
    assert portable.usable_cores() == cores


@pytest.mark.parametrize(
    ("full_sync", "calls"),
    [(None, ["fsync"]), (fcntl.F_GETFD, []), (-1, ["fsync"])],
    ids=["none", "works", "fails"],
)
def test_a_full_sync_is_used_where_it_works(tmp_path, monkeypatch, full_sync, calls):
    made = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", full_sync, raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.append("fsync"))
    with open(tmp_path / "file", "wb") as file:
        portable.sync_to_disk(file.fileno())
    assert made == calls


def test_a_pair_of_sockets_holds_a_steps_masks():
    ours, theirs = portable.socket_pair()
    with ours, theirs:
        ours.setblocking(False)
        assert ours.send(bytes(128 << 10)) == len(theirs.recv(128 << 10, socket.MSG_WAITALL)) == 128 << 10
