"""Makes a folder appear whole or not at all."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from elinvar import system

_DRAFT = "model"


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `target` if the block succeeds. Otherwise nothing is left."""
    with ExitStack() as cleanup:
        for parent in reversed([parent for parent in target.parents if not parent.exists()]):
            cleanup.callback(_remove_if_empty, parent)
            parent.mkdir(exist_ok=True)
        scratch = cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
        )
        # The lock tells `remove_abandoned_drafts` that this process is alive.
        descriptor = cleanup.enter_context(_opened(Path(scratch)))
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft = Path(scratch, _DRAFT)
        draft.mkdir()
        yield draft
        for path in (*draft.rglob("*"), draft):
            _sync(path)
        draft.rename(target)
        _sync(target.parent)


def remove_abandoned_drafts(target: Path) -> None:
    """Removes the drafts of `target` whose processes were killed."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.\w{{8}}")
    for scratch in target.parent.glob(".*"):
        if not pattern.fullmatch(scratch.name):
            continue
        with suppress(OSError), _opened(scratch) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.listdir(scratch) == [_DRAFT]:
                shutil.rmtree(scratch)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        system.sync_to_disk(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
