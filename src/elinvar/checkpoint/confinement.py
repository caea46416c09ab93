"""Keeps the files that a client names within the folder that the operator allows."""

import os
from pathlib import Path
from typing import NamedTuple

from elinvar.errors import SetupError


class Confinement(NamedTuple):
    root: Path | None = None
    """Without links. None allows any path."""

    def allows(self, path: Path) -> bool:
        return self.root is None or Path(os.path.realpath(path)).is_relative_to(self.root)

    def find(self, typed: str) -> Path:
        """An existing path. A relative one starts at the working directory, or failing that at the root."""
        if not typed or "\0" in typed:
            raise SetupError(f"{typed[:200]!r} is not a path")
        path = Path(os.path.expanduser(typed))
        if self.root and not self.allows(path):
            path = self.root / path
        self._check(path)
        path = Path(os.path.realpath(path)) if self.root else path
        if not os.path.exists(path):
            raise SetupError(f"{typed[:500]!r} does not exist")
        return path.absolute()

    def file(self, path: Path) -> Path:
        """Where a file really is. It need not exist."""
        self._check(path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise SetupError(f"{path} is not a plain file")  # Reading a pipe would wait for ever.
        return Path(os.path.realpath(path)) if self.root else path

    def _check(self, path: Path) -> None:
        # The message is the same whether or not the path exists.
        if not self.allows(path):
            raise SetupError(f"{str(path)[:500]!r} leads outside the folder of --allow-updates")


ANYWHERE = Confinement()
