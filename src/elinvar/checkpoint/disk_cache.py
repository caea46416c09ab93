"""A cache on disk for what is slow to derive from a model's file. It may be deleted at any time."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from elinvar.version import VERSION


def cached_on_disk(source: Path, settings: object, make: Callable[[], Any]) -> Any:
    """Returns the JSON value that `make` derives from `source`, from the cache if it is there.

    `make` runs again if the file, the settings or the release have changed, and every time if the
    cache cannot be written.
    """
    status = source.stat()
    key = repr(
        (str(source.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, settings, VERSION)
    )
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "elinvar")
    path = root / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = make()
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            Path(scratch, path.name).write_text(json.dumps(value))
            Path(scratch, path.name).replace(path)
    return value
