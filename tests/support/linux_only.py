"""The standard library's names that Linux has and macOS lacks, by the type stubs that come with mypy."""

import ast
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

MODULES = ["errno", "fcntl", "mmap", "os", "resource", "select", "selectors", "signal", "socket", "time"]
_STUBS = Path(importlib.util.find_spec("mypy").origin).with_name("typeshed") / "stdlib"

_SITECUSTOMIZE = """
import selectors
import sys

import psutil  # Its own part for Linux needs some of the names as it is imported.

for module, names in {missing!r}.items():
    for name in names:
        vars(__import__(module)).pop(name, None)


def refuse_abstract_sockets(event, arguments):
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\\0", b"\\0"):
        raise FileNotFoundError("only Linux has abstract sockets")


selectors.DefaultSelector = selectors.PollSelector
sys.addaudithook(refuse_abstract_sockets)
"""


def linux_only(module, version):
    stub = _STUBS / f"{module}.pyi"
    body = ast.parse((stub if stub.exists() else _STUBS / module / "__init__.pyi").read_text()).body
    linux, macos = (
        set(_declared(body, SimpleNamespace(platform=platform, version_info=version)))
        for platform in ("linux", "darwin")
    )
    return {name for name in linux - macos if not name.startswith("_")}


def unlike_linux(folder):
    """The environment of processes that lack those names and take the portable path."""
    missing = {module: sorted(linux_only(module, sys.version_info)) for module in MODULES}
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(missing=missing))
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"ELINVAR_PORTABLE": "1", "PYTHONPATH": search_path}


def _declared(statements, system):
    for statement in statements:
        match statement:
            case ast.If(test, body, orelse):
                yield from _declared(body if eval(ast.unparse(test), {"sys": system}) else orelse, system)
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
                yield name
            case ast.Assign([ast.Name(name)]):
                yield name
            case ast.ImportFrom(names=aliases):
                yield from (alias.asname for alias in aliases if alias.asname)
