"""A cache on disk for what is slow to derive from a model's file. It may be deleted at any time."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from elinvar.version import VERSION


def cached_on_disk(source: Path, settings: object, make: Callable[[], Any]) -> Any:
    """Returns the JSON value that `make` derives from a file too large to hash, with these settings.

    The file is known by its identity and times, so the value must not vouch for its content.
    """
    status = source.stat()
    version = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return cached_by_key([bytes(source.resolve()), version, settings], make)


def cached_by_key(key: object, make: Callable[[], Any]) -> Any:
    """Returns the JSON value that `make` gives, from the cache if it is there.

    `key` holds all that the value depends on. `make` runs again in another release, and every time if
    it gives None or the cache cannot be written.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "elinvar")
    name = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([key, VERSION]))
    path = root / f"{name}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = make()
    if value is None:
        return None
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            Path(scratch, path.name).write_text(json.dumps(value))
            Path(scratch, path.name).replace(path)
    return value
