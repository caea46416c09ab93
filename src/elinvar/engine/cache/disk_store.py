"""Blocks of the prefix cache as files. docs/formats.md describes them.

Any thread may call a store, and any number of processes may share its folder. A file appears whole, and is
checked whenever it is read, so a crash or anything else that damages it costs only a miss.
"""

import fcntl
import hashlib
import logging
import os
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.errors import SetupError

_log = logging.getLogger(__name__)

Bytes: TypeAlias = NDArray[np.uint8]

FORMAT_VERSION = 1
_MAGIC = b"ELINVARP"
_HEADER = struct.Struct("<8sQ16s")
_ROOT = "elinvar-prefixes"
_UNFINISHED = "unfinished"
_DISK_BLOCK = 4096
# Making room scans the whole folder, so it frees more than one file needs.
_FILLED_AFTER_EVICTION = 0.9


class DiskStore:
    """Files are known by names such as `kv/0-1f3a`. When there are too many, the least recently used go."""

    def __init__(self, folder: Path, identity: str, capacity: int) -> None:
        """Only stores of the same `identity` find each other's files. All share `capacity` bytes."""
        self._root = folder / _ROOT
        self._identity = f"{FORMAT_VERSION} {identity}".encode()
        self._own = self._root / hashlib.sha256(self._identity).hexdigest()[:32]
        self._capacity = capacity
        self._has_warned = False
        try:
            self._make_private_root()
        except OSError as error:
            raise SetupError(f"--prefix-cache-dir {folder} cannot be used: {error.strerror}") from error
        with self._tolerating_failure(), self._locked() as usage:
            _write_count(usage, self._evict_to(capacity))

    def __contains__(self, name: str) -> bool:
        return os.path.exists(f"{self._own}/{name}")

    def names(self, kind: str) -> list[str]:
        try:
            return [f"{kind}/{name}" for name in os.listdir(self._own / kind)]
        except OSError:
            return []

    def read(self, name: str, size: int) -> Bytes | None:
        """None unless the file holds `size` bytes that were written under this name. A bad one is removed."""
        header = bytearray(_HEADER.size)
        data = np.empty(size, np.uint8)
        try:
            # A pipe in its place must not hold this thread.
            with open(os.open(self._own / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                is_whole = file.readinto(header) and file.readinto(data.data) == size and not file.read(1)
            if is_whole and header == self._header(name, [data]):
                return data
            os.unlink(self._own / name)
        except OSError:
            pass
        return None

    def touch(self, name: str) -> bool:
        """Makes a file the most recently used. Returns whether it exists."""
        now = time.time_ns()  # The kernel's own time is too coarse to keep the order.
        try:
            os.utime(f"{self._own}/{name}", ns=(now, now))
        except OSError:
            return False
        return True

    def write(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Stores the parts, one after another. Returns whether that worked."""
        size = _on_disk(_HEADER.size + sum(part.size for part in parts))
        if size > self._capacity:
            return False
        header = self._header(name, parts)
        with self._tolerating_failure(), self._locked() as usage:
            used = _read_count(usage)
            if used is None or used + size > self._capacity:
                used = self._evict_to(int(_FILLED_AFTER_EVICTION * self._capacity) - size)
            # It is counted first, so a crash leaves the count too high, which the next scan corrects.
            _write_count(usage, used + size)
            self._create(self._own / name, [header, *(part.data for part in parts)])
        return self.touch(name)

    def _header(self, name: str, parts: Sequence[Bytes]) -> bytes:
        checksum = xxhash.xxh3_128(self._identity + b"\0" + name.encode() + b"\0")
        for part in parts:
            checksum.update(part.data)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())

    def _create(self, path: Path, contents: Sequence[bytes | memoryview]) -> None:
        for folder in (self._own, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        unfinished = self._root / _UNFINISHED
        try:
            with open(unfinished, "wb", opener=_open_private) as file:
                file.writelines(contents)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _evict_to(self, size: int) -> int:
        """Removes the oldest files until the rest fit. Returns their size."""
        (self._root / _UNFINISHED).unlink(missing_ok=True)
        files = []
        for path in self._root.glob("*/*/*"):
            with suppress(OSError):
                status = path.lstat()
                files.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(file_size for _, file_size, _ in files)
        for _, file_size, path in sorted(files):
            if used <= size:
                break
            used -= file_size
            with suppress(OSError):
                path.unlink()
        return used

    def _make_private_root(self) -> None:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        status = self._root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(0, f"its {_ROOT} is a link, or belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Keeps other writers out, and gives the descriptor of the file that counts the bytes in use."""
        self._make_private_root()  # It may be deleted at any time.
        usage = _open_private(self._root / "usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                _log.warning(
                    "Prefixes cannot be written to %s for now: %s", self._root.parent, error.strerror
                )
            self._has_warned = True


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _read_count(usage: int) -> int | None:
    text = os.pread(usage, 20, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_count(usage: int, count: int) -> None:
    os.pwrite(usage, b"%020d" % count, 0)
