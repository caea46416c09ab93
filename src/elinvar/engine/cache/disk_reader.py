"""Brings a waiting sequence's prefix from the disk into the prefix cache, where admitting it finds it.

Threads do all that touches the disk. The engine's thread only copies a batch of blocks between two steps.
"""

from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeAlias

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.disk_entries import Entries, Entry, snapshot_lengths
from elinvar.engine.cache.disk_store import Bytes, DiskStore
from elinvar.engine.sequence import Sequence
from elinvar.engine.tokens import Tokens

_BATCH_BYTES = 32 << 20
_THREADS = 2
# Further sequences wait for their turn, and often find that an earlier one has brought their prefix.
_MAX_RESTORING = 2

_Restoring: TypeAlias = Generator[Future[Any], None, None]
"""Runs on the engine's thread, and yields what it is waiting for."""


class DiskReader:
    def __init__(self, store: DiskStore, entries: Entries, on_read: Callable[[str, bool], None]) -> None:
        """`on_read` is told a file's name, and whether it was good."""
        self.restored_tokens = 0
        self._store = store
        self._entries = entries
        self._on_read = on_read
        self._threads = ThreadPoolExecutor(_THREADS, "prefix-reader")
        self._restoring: dict[Sequence, tuple[_Restoring, Future[Any]]] = {}
        self._finished: set[Sequence] = set()

    def is_pending(self, sequence: Sequence, cached: int) -> bool:
        """Whether the disk may still add to the `cached` tokens. The first call begins to look."""
        if sequence in self._restoring:
            return True
        if sequence in self._finished or sequence.first_output - cached < BLOCK_SIZE:
            return False
        if len(self._restoring) < _MAX_RESTORING:
            self._resume(sequence, self._restore(sequence.tokens.detached(), cached, sequence.first_output))
        return True

    def forget(self, sequence: Sequence) -> None:
        self._restoring.pop(sequence, None)
        self._finished.discard(sequence)

    def advance(self) -> None:
        """Goes on wherever a thread has finished. Call it between steps."""
        for sequence, (restoring, awaited) in list(self._restoring.items()):
            if awaited.done():
                self._resume(sequence, restoring)

    def wait(self, seconds: float) -> bool:
        """Waits for a thread, and returns whether any was at work."""
        wait([awaited for _, awaited in self._restoring.values()], seconds, FIRST_COMPLETED)
        return bool(self._restoring)

    def _resume(self, sequence: Sequence, restoring: _Restoring) -> None:
        if awaited := next(restoring, None):
            self._restoring[sequence] = restoring, awaited
        else:
            del self._restoring[sequence]
            self._finished.add(sequence)
            sequence.known_hits = None

    def _restore(self, tokens: Tokens, cached: int, limit: int) -> _Restoring:
        """After a bad file it tries again, for the longest prefix that does without that one."""
        bad: set[str] = set()
        while True:
            planned = self._threads.submit(self._plan, tokens, cached, limit, bad)
            yield planned
            if not (needed := planned.result()):
                return
            for entry in filter(self._entries.is_in_memory, needed):
                self._entries.refresh(entry)
            known = len(bad)
            length = needed[0].length
            if (yield from self._load(needed, tokens, bad)):
                self.restored_tokens += length - cached
            if len(bad) == known:
                return

    def _load(self, needed: list[Entry], tokens: Tokens, bad: set[str]) -> Generator[Future[Any], None, bool]:
        """Returns whether all arrived. One batch is read while the one before is copied."""
        reading = self._threads.submit(self._read, self._take_batch(needed))
        while True:
            yield reading
            if not (files := reading.result()):
                return True
            reading = self._threads.submit(self._read, self._take_batch(needed))
            for entry, data in files:
                self._on_read(entry.name, data is not None)
                if data is None:
                    bad.add(entry.name)
                elif not self._entries.is_in_memory(entry) and not self._entries.copy_in(entry, tokens, data):
                    return False
            if any(data is None for _, data in files):
                return False

    def _take_batch(self, needed: list[Entry]) -> list[Entry]:
        batch = []
        size = 0
        while needed and size < _BATCH_BYTES:
            entry = needed.pop()
            if not self._entries.is_in_memory(entry):
                batch.append(entry)
                size += self._entries.size(entry)
        return batch

    def _read(self, batch: list[Entry]) -> list[tuple[Entry, Bytes | None]]:
        return [(entry, self._store.read(entry.name, self._entries.size(entry))) for entry in batch]

    def _plan(self, tokens: Tokens, cached: int, limit: int, bad: set[str]) -> list[Entry]:
        """The entries of the longest prefix that is longer than `cached`, and that memory and disk have."""
        entries = self._entries

        @cache
        def has(entry: Entry) -> bool:
            return entries.is_in_memory(entry) or (entry.name not in bad and entry.name in self._store)

        whole = [number for number, group in enumerate(entries.groups) if not group.window]
        for end in range(BLOCK_SIZE, limit + 1, BLOCK_SIZE):
            if not all(has(entries.block(tokens, group, end)) for group in whole):
                limit = end - 1
                break
        lengths = snapshot_lengths(self._store) if entries.states else range(0, limit + 1, BLOCK_SIZE)
        for length in sorted((length for length in lengths if cached < length <= limit), reverse=True):
            if all(map(has, entries.to_resume(tokens, length))):
                return list(entries.to_resume(tokens, length))
        return []
