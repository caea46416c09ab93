"""Environments that hold a copy of the working tree's package, with no need to build it again."""

import shutil
import subprocess
import venv
from pathlib import Path

from elinvar.backend.cpu import _kernels

ROOT = Path(__file__).parents[2]


def environment_with_elinvar(folder, module=_kernels.__file__, borrowed=()):
    """Makes a virtual environment, and returns its Python.

    `module` is the built C++ module, and `borrowed` are folders of packages that it may import too.
    """
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    script = "import site; print(site.getsitepackages()[0])"
    packages = Path(subprocess.check_output([python, "-c", script], text=True).strip())
    shutil.copytree(ROOT / "src/elinvar", packages / "elinvar", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(module, packages / "elinvar/backend/cpu")
    (packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
    return python
