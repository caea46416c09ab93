"""import-linter reads import statements, so no source may reach a module in any other way."""

import ast
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
# `python -m` starts these in processes of their own.
PROGRAMS = {"elinvar.sandbox", "elinvar.worker"}


def is_module(text):
    """Whether a string names one of our modules, alone or as "module:attribute"."""
    found = re.fullmatch(r"(elinvar(?:\.\w+)+)(:\w+)?", text)
    path = found and SOURCE / found[1].replace(".", "/")
    return bool(found) and (path.is_dir() or path.with_suffix(".py").exists())


def imports_by_string(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name) and node.id == "__import__":
            yield node.id
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and is_module(node.value):
            yield node.value


def test_no_source_imports_by_string():
    found = {
        (path.name, name) for path in SOURCE.rglob("*.py") for name in imports_by_string(path.read_text())
    }
    assert {(file, name) for file, name in found if name not in PROGRAMS} == set()


def test_each_form_is_noticed():
    code = (
        'load("elinvar.cluster"); command("elinvar.cli.serve:serve"); __import__(name); "elinvar.safetensors"'
    )
    assert set(imports_by_string(code)) == {"elinvar.cluster", "elinvar.cli.serve:serve", "__import__"}


def test_every_folder_of_modules_is_a_package():
    """import-linter passes over a folder without __init__.py."""
    folders = {path.parent for path in SOURCE.rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
