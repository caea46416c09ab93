"""The results file: one line for each row, in order, and safe to resume at any byte."""

import fcntl
import logging
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from elinvar import system
from elinvar.errors import SetupError
from elinvar.request.fingerprint import Fingerprint, differences, with_later_arithmetic

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_OPENING = b'{"elinvar_batch":'
_SYNC_SECONDS = 2
# JSON leaves these as they are, and a terminal would obey them.
_RAW_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


def fingerprint_of(path: Path) -> Fingerprint | None:
    """That of an earlier try, if there has been one."""
    if not path.is_file():
        return None
    # Opening the results says what is wrong with them.
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        return Fingerprint.parse(msgspec.json.decode(file.readline())["run"]["fingerprint"])
    return None


class Results:
    """An open, locked results file. Opening it keeps the whole lines of an earlier try.

    `run` describes what the results depend on. Each line repeats it, so no other file is needed.
    """

    def __init__(self, path: Path, run: dict[str, str]) -> None:
        self.rows = 0
        self.errors = 0
        self.first_error: dict[str, Any] | None = None
        self.is_from_release = False
        """Whether release 0.1.0 began the file."""
        self._has_older_arithmetic = False
        self._path = path
        self._run = run
        self._synced = time.monotonic()
        try:
            # Without a buffer, nothing is left to write after a write has failed.
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise SetupError(f"{path} cannot be written: {error}") from error
        # A pipe or a device has nothing to resume.
        self._is_stored = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        try:
            if self._is_stored:
                self._lock()
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def append(self, result: dict[str, Any]) -> None:
        if result["response"] and "adapters" not in self._run:
            # It is the engine's, except in a file that began with only its base.
            result["response"]["body"]["system_fingerprint"] = self._run["fingerprint"]
        line = {"elinvar_batch": FORMAT_VERSION, "id": f"batch_req_{self.rows}"} | result | {"run": self._run}
        data = msgspec.json.encode(line) + b"\n"
        if not self._is_stored and self._file.isatty():
            data = _RAW_CONTROLS.sub(lambda control: b"\\u%04x" % control[0][-1], data)
        unwritten = memoryview(data)
        with self._explained():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()
        self._count(line)

    def close(self) -> None:
        with self._explained(), self._file:
            self._sync()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(f"another run is writing {self._path}") from error

    def _sync(self) -> None:
        if self._is_stored:
            system.sync_to_disk(self._file.fileno())
        self._synced = time.monotonic()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"{self._path} cannot be written: {error.strerror}; run again to resume after row {self.rows}"
            ) from error

    def _resume(self) -> None:
        # On macOS, a standard output that has been sent to a new file cannot be opened for reading.
        if not os.fstat(self._file.fileno()).st_size:
            return
        given = self._run
        whole_bytes = 0
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise SetupError(f"{self._path} cannot be read, and so not resumed: {error.strerror}") from error
        with file:
            for line in file:
                # A killed run may have left part of a line, and a power cut may leave zeros after it.
                if not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                    self._file.truncate(whole_bytes)
                    break
                self._count(self._checked(line))
                whole_bytes += len(line)
        if self._has_older_arithmetic:
            _log.warning(
                "%s was begun with an older GPU arithmetic. Its further lines have this release's bits, and "
                "their fingerprint says so.",
                self._path,
            )
        self.is_from_release = self._run != given
        if self.is_from_release:
            _log.warning(
                "%s was begun by a release that did not record its tokenizer, end tokens or chat template. "
                "They are taken to be this run's, and its further lines do not record them either.",
                self._path,
            )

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
        self._carry_over(run)
        if different := _differences(self._run, run):
            raise self._refusal(f"this run differs from it in its {' and '.join(different)}")
        # A fingerprint with only its base stays so: no line may claim what earlier ones cannot.
        self._run = {name: run[name] for name in self._run}
        return row

    def _carry_over(self, run: dict[str, Any]) -> None:
        """Lets a run go on whose GPU arithmetic has been replaced. Its further lines name the new one."""
        stored = str(run.get("fingerprint"))
        run["fingerprint"] = with_later_arithmetic(stored, self._run["fingerprint"])
        self._has_older_arithmetic |= run["fingerprint"] != stored

    def _count(self, row: dict[str, Any]) -> None:
        self.rows += 1
        if row.get("error") is not None:
            self.errors += 1
            self.first_error = self.first_error or row["error"]

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(f"cannot resume {self._path}: {cause}; choose another --output, or remove it")


def _differences(run: dict[str, str], stored: dict[str, Any]) -> list[str]:
    """Names what differs between two runs."""
    different = []
    for name in dict.fromkeys([*run, "adapters"]):
        value = run.get(name)
        if name == "fingerprint":
            if parts := differences(str(value), str(stored.get(name))):
                different.append(f"fingerprint ({', '.join(parts)})")
        elif stored.get(name) != value:
            different.append(name)
    return different
