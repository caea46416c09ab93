"""Calls for sandbox processes, which import them by name."""

import ctypes
import os
import re
import time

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


def hoard(state):
    """Keeps 400 MB, and waits to be ended for it."""
    state.append(b"x" * (400 << 20))
    time.sleep(60)


def spin(state):
    re.match("(a+)+b", "a" * 100)
