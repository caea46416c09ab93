"""What a sandbox process is working on. It is in shared memory, so it can be read after a crash."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

_BYTES = 256


class Subject:
    """A short text that a process shares with the fork server."""

    of_this_process: "Subject | None" = None
    """None outside a sandbox process."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BYTES)

    def read(self) -> str:
        return self._memory[:].rstrip(b"\0").decode(errors="replace")

    @contextmanager
    def set_to(self, text: str) -> Iterator[None]:
        """Holds the text, unless the block ends the process."""
        before = self._memory[:]
        self._memory[:] = text.encode()[:_BYTES].ljust(_BYTES, b"\0")
        try:
            yield
        except (MemoryError, RecursionError):
            before = self._memory[:]
            raise
        finally:
            self._memory[:] = before
