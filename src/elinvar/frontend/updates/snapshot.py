"""A private copy of a model's files, from which workers load it whatever becomes of the originals."""

import fcntl
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from elinvar.errors import SetupError

_PREFIX = ".elinvar-weights-"
_LOCK_FILE = ".lock"
# A folder that is younger may be about to be locked.
_LEAST_AGE_SECONDS = 60


class Snapshot:
    """A folder that goes with this object. One that a killed process has left goes when the next is made."""

    def __init__(self, parent: Path | None) -> None:
        """Without a `parent`, it lies among the temporary files."""
        parent = parent or Path(tempfile.gettempdir())
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        lock = (self.path / _LOCK_FILE).open("w")
        weakref.finalize(self, lock.close)
        fcntl.flock(lock, fcntl.LOCK_EX)

    def write(self, name: Path | str, data: bytes) -> None:
        self._place(name).write_bytes(data)

    def copy(self, file: Path, name: str) -> None:
        if not file.exists():
            raise SetupError(f"{file} is missing")
        before = file.stat()
        shutil.copyfile(file, self._place(name))
        after = file.stat()
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise SetupError(f"{file} changed while it was being read; update once it is written")

    def _place(self, name: Path | str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (path / _LOCK_FILE).open("r+") as lock:
            if time.time() - path.stat().st_mtime > _LEAST_AGE_SECONDS:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
