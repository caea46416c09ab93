import dataclasses
import importlib.util
from unittest import mock

import pytest

from elinvar.backend.cuda.interpreter import is_interpreted


@pytest.fixture(scope="module", autouse=True)
def quicker_interpreter():
    """Spares Triton's interpreter work that changes no result, and takes most of its time.

    It patches the whole language at every call within a kernel, where once for each module and launch is
    enough. It also checks every sum of integers for overflow, and reads the answer only when debugging.
    """
    if not is_interpreted() or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patched = set()
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def launch_afresh(self, *arguments, **constants):
        patched.clear()
        return launch(self, *arguments, **constants)

    def call_patching_once(self, *arguments, **constants):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **constants)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **constants)

    builder = interpreter.interpreter_builder
    with (
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_patching_once),
    ):
        yield
