"""Calls for sandbox processes, which import them by name."""

import ctypes
import os
import re

from elinvar.errors import RequestError


def append(state, item):
    state.append(item)
    return state


def pids(state):
    return os.getpid(), os.getppid()


def refuse(state):
    raise RequestError("field", "is wrong")


def bug(state):
    raise KeyError("a bug")


def crash(state):
    ctypes.string_at(0)


def recurse(state):
    recurse(state)


def allocate(state):
    return len(b"x" * (1 << 30))


def spin(state):
    re.match("(a+)+b", "a" * 100)
