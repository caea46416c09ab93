"""Writes the prefix cache through to disk as it fills, so that it also outlives a crash."""

from concurrent.futures import Future, ThreadPoolExecutor

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache import snapshot_points
from elinvar.engine.cache.disk_entries import Entries, Entry
from elinvar.engine.cache.disk_store import Bytes, DiskStore
from elinvar.engine.sequence import Sequence

# The engine's thread only copies blocks, and beside running streams about this many bytes a step.
_STEP_BYTES = 32 << 20
# Copies that wait for a slow disk. Beyond them blocks wait in the cache, and may be evicted unwritten.
_BACKLOG_BYTES = 512 << 20
_MAX_REMEMBERED = 2**17


class DiskWriter:
    def __init__(self, store: DiskStore, entries: Entries) -> None:
        self._store = store
        self._entries = entries
        self._thread = ThreadPoolExecutor(1, "prefix-writer")
        self._offered: dict[Entry, None] = {}
        """In the order in which they should be evicted from the disk."""
        self._stored: set[str] = set()
        """Names that are believed to be on disk, and so are not copied again."""
        self._writing: dict[Future[None], int] = {}
        self._last_request: int | None = None

    def offer_filled(self, sequence: Sequence, before: int) -> None:
        """Notes the blocks that a running sequence has filled since `before`."""
        for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            for number, group in enumerate(self._entries.groups):
                if group.keeps(sequence, index):
                    self._offer(self._entries.block(sequence.tokens, number, (index + 1) * BLOCK_SIZE))

    def offer_snapshot(self, sequence: Sequence, length: int) -> None:
        for entry in self._entries.to_resume(sequence.tokens, length, length // BLOCK_SIZE):
            self._offer(entry)

    def offer_finished(self, sequence: Sequence) -> None:
        """Notes all that a next turn needs. Heads come last, so that the disk evicts tails first."""
        end = sequence.computed
        lengths = [end - end % BLOCK_SIZE]
        if states := self._entries.states:
            limits = (end, end - snapshot_points.REWRITTEN, min(end, sequence.prompt_length - 1))
            lengths = sorted(
                {states.latest(sequence.tokens, max(0, limit)) for limit in limits}, reverse=True
            )
        # The samples of one request share its prompt.
        is_sibling = sequence.request_id == self._last_request
        self._last_request = sequence.request_id
        first_block = sequence.prompt_length // BLOCK_SIZE if is_sibling else 0
        for length in filter(None, lengths):
            for entry in self._entries.to_resume(sequence.tokens, length, first_block):
                self._offer(entry)

    def note(self, name: str, is_stored: bool) -> None:
        """Is told what reading a file has shown."""
        (self._stored.add if is_stored else self._stored.discard)(name)

    def flush(self, has_streams: bool) -> None:
        """Copies offered blocks, between steps, and hands them to the thread."""
        if not self._offered:
            return
        self._writing = {future: size for future, size in self._writing.items() if not future.done()}
        room = _BACKLOG_BYTES - sum(self._writing.values())
        if has_streams:
            room = min(room, _STEP_BYTES)
        if len(self._stored) > _MAX_REMEMBERED:
            self._stored.clear()
        files: list[tuple[str, list[Bytes]]] = []
        size = 0
        for entry in list(self._offered):
            if size >= room:
                break
            del self._offered[entry]
            if entry.name in self._stored or not self._entries.is_in_memory(entry):
                files.append((entry.name, []))
            else:
                files.append((entry.name, self._entries.copy_out(entry)))
                self._stored.add(entry.name)
                size += self._entries.size(entry)
        self._writing[self._thread.submit(self._write, files)] = size

    def _offer(self, entry: Entry) -> None:
        self._offered.pop(entry, None)
        if len(self._offered) < _MAX_REMEMBERED:
            self._offered[entry] = None

    def _write(self, files: list[tuple[str, list[Bytes]]]) -> None:
        """A file without contents is only marked as used."""
        for name, parts in files:
            self.note(name, self._store.touch(name) or (bool(parts) and self._store.write(name, parts)))
