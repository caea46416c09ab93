"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

import dataclasses
import inspect
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter


@contextmanager
def quickened():
    with ExitStack() as stack:
        for patches in (_no_overflow_checks, _patching_once, _known_builtins, _known_shapes, _known_dtypes):
            for patch in patches():
                stack.enter_context(patch)
        yield


def _no_overflow_checks():
    """It checks every sum of integers for overflow, and reads the answer only when debugging."""
    builder = interpreter.interpreter_builder
    yield mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _patching_once():
    """It patches the whole language at every call within a kernel. Once a module and launch is enough."""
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

    yield mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh)
    yield mock.patch.object(interpreter.InterpretedFunction, "__call__", call_patching_once)


def _known_builtins():
    """It searches the language for the functions to patch at every launch."""

    @cache
    def builtin_names(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, *rest):
        for name in builtin_names(owner):
            member = getattr(owner, name)
            if tl.core.is_builtin(member):  # Otherwise it is patched already.
                interpreter._patch_attr(owner, name, member, *rest)

    yield mock.patch.object(interpreter, "_patch_builtin", patch_builtins)


def _known_shapes():
    """It builds and checks a shape for each value and each type. Here they copy the first of their shape."""
    make_tensor, make_type = tl.tensor.__init__, tl.block_type.__init__
    tensors, types = {}, {}

    def copy_tensor(self, handle, type):
        shape = tuple(type.shape.values) if type.is_block() else ()
        if shape not in tensors:
            make_tensor(self, handle, type)
            tensors[shape] = dict(vars(self))
        vars(self).update(tensors[shape], handle=handle, type=type, dtype=type.scalar)

    def copy_type(self, element_ty, shape):
        key = (element_ty.name, *tl.core._unwrap_shape(shape))
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    yield mock.patch.object(tl.tensor, "__init__", copy_tensor)
    yield mock.patch.object(tl.block_type, "__init__", copy_type)


def _known_dtypes():
    """It builds a table of all NumPy's types to look one up."""
    look_up = interpreter._get_np_dtype
    dtypes = {}

    def remember(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = look_up(dtype)
        return dtypes[dtype.name]

    yield mock.patch.object(interpreter, "_get_np_dtype", remember)
