"""The collective, over Gloo."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from ray.experimental import internal_kv

from elinvar.backend.base import Floats
from elinvar.model.shard import Shard

# A hung shard is found by pings, so Gloo itself waits for any stage, however slow.
_PATIENCE = timedelta(days=1)


class _Noticeboard(distributed.Store):  # type: ignore[misc]
    """Where ranks find each other's addresses: Ray's key-value store. PyTorch's own store would
    open another port, and look up its clients in DNS."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._prefix = f"elinvar/{name}/"

    def set(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        while (value := internal_kv._internal_kv_get(self._prefix + key)) is None:
            time.sleep(0.05)
        return bytes(value)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooCollective:
    """A rank gathers within its stage, and passes rows to the same rank of the next stage."""

    def __init__(self, shard: Shard, meeting: str, host: str) -> None:
        torch.set_num_threads(1)
        store = self._store = _Noticeboard(meeting)
        self._shard = shard
        self._stage = _join(store, f"stage {shard.stage}", shard.rank, shard.ranks, host)
        self._line = _join(store, f"line {shard.rank}", shard.stage, shard.stages, host)
        self._sending: list[Any] = []

    def all_gather(self, rows: Floats, widths: Sequence[int]) -> Floats:
        if not len(rows):
            return np.empty((0, sum(widths)), np.float32)
        # Gloo gathers equal sizes only.
        own = np.zeros((len(rows), max(widths)), np.float32)
        own[:, : rows.shape[1]] = rows
        parts = np.empty((len(widths), *own.shape), np.float32)
        self._stage.allgather([list(torch.from_numpy(parts))], [torch.from_numpy(own)]).wait()
        return np.concatenate([part[:, :width] for part, width in zip(parts, widths, strict=True)], axis=1)

    def send(self, rows: Floats) -> None:
        self._sending.append(self._line.send([torch.from_numpy(rows.copy())], self._shard.stage + 1, 0))

    def flush(self) -> None:
        """Waits until all that was sent has been received."""
        for sent in self._sending:
            sent.wait()
        self._sending.clear()

    def receive(self, count: int, width: int) -> Floats:
        rows = np.empty((count, width), np.float32)
        self._line.recv([torch.from_numpy(rows)], self._shard.stage - 1, 0).wait()
        return rows


def _join(store: Any, name: str, rank: int, size: int, host: str) -> Any:
    if size == 1:
        return None
    # Left alone, Gloo would listen wherever the host name resolves, not where Ray reaches this node.
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout, options._threads = _PATIENCE, 1
    return distributed.ProcessGroupGloo(distributed.PrefixStore(name, store), rank, size, options)
