"""A private copy of a model's files, from which workers load it whatever becomes of the originals."""

import fcntl
import shutil
import tempfile
import time
import uuid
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
        self._linked: dict[str, tuple[Path, tuple[int, ...] | None]] = {}

    def write(self, name: Path | str, data: bytes) -> None:
        path = self._place(name)
        path.unlink(missing_ok=True)  # Writing through a link would change the user's file.
        path.write_bytes(data)

    def link(self, file: Path, name: str) -> None:
        """Stands for a large file until `copy_linked`, so that workers can load it while it is copied."""
        if not file.exists():
            raise SetupError(f"{self.path / name} is missing")
        self._linked[name] = file, _version_of(file)
        self._place(name).symlink_to(file)

    def copy_linked(self) -> None:
        """Each link then leads to a copy. Renaming the copy over it would make ext4 flush it first."""
        for name, (file, _) in self._linked.items():
            copy = self.path / uuid.uuid4().hex
            link = copy.with_suffix(".link")
            try:
                shutil.copyfile(file, copy)
                link.symlink_to(copy)
                link.replace(self.path / name)
            except OSError as error:
                raise SetupError(
                    f"{file} could not be copied to {self.path.parent}: {error.strerror}"
                ) from error

    def check_unchanged(self) -> None:
        """Raises unless all who have read a linked file, or its copy, have seen the same bytes."""
        for name, (file, version) in self._linked.items():
            if _version_of(file) != version:
                raise SetupError(
                    f"{self.path / name} changed while it was being read; update once it is written"
                )

    def _place(self, name: Path | str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _version_of(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (path / _LOCK_FILE).open("r+") as lock:
            if time.time() - path.stat().st_mtime > _LEAST_AGE_SECONDS:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
