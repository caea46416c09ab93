"""The results file: one line for each row, in order, and safe to resume at any byte."""

import fcntl
import os
import time
from pathlib import Path
from typing import Any

import msgspec

from elinvar.errors import SetupError

FORMAT_VERSION = 1
_OPENING = b'{"elinvar_batch":'
_SYNC_SECONDS = 2


class Results:
    """An open, locked results file. Opening it keeps the whole lines of an earlier try.

    `run` describes what the results depend on. Each line repeats it, so no other file is needed.
    """

    def __init__(self, path: Path, run: dict[str, str]) -> None:
        self.rows = 0
        self.errors = 0
        self._path = path
        self._run = run
        self._synced = time.monotonic()
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(f"another run is writing {path}") from error
        except OSError as error:
            raise SetupError(f"{path} cannot be written: {error}") from error
        try:
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def append(self, result: dict[str, Any]) -> None:
        line = {"elinvar_batch": FORMAT_VERSION, "id": f"batch_req_{self.rows}"} | result | {"run": self._run}
        try:
            self._file.write(msgspec.json.encode(line) + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise SetupError(f"{self._path} cannot be written: {error}; run again to resume") from error
        self._count(line)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _resume(self) -> None:
        self._file.seek(0)
        whole_bytes = 0
        for line in self._file:
            # A killed run may have left part of a line, and a power cut may leave zeros after it.
            if not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                self._file.truncate(whole_bytes)
                return
            self._count(self._checked(line))
            whole_bytes += len(line)

    def _checked(self, line: bytes) -> dict[str, Any]:
        """Decodes a line, and raises unless it is this run's next result."""
        try:
            row: dict[str, Any] = msgspec.json.decode(line)
            version = row["elinvar_batch"]
            row_id = row["id"]
            run = dict(row["run"])
        except (ValueError, LookupError, TypeError) as error:
            raise self._refusal(f"its line {self.rows + 1} is not a result") from error
        if version != FORMAT_VERSION:
            raise self._refusal(f"it has format version {version}, which needs a newer Elinvar")
        if row_id != f"batch_req_{self.rows}":
            raise self._refusal(f"its lines have been reordered or removed at line {self.rows + 1}")
        if different := [name for name, value in self._run.items() if run.get(name) != value]:
            raise self._refusal(f"this run differs from it in its {' and '.join(different)}")
        return row

    def _count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        if row.get("error") is not None:
            self.errors += 1

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(f"cannot resume {self._path}: {cause}; choose another --output, or remove it")
