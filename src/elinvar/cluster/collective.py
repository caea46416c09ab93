"""Communication between shards: over Gloo, or between GPUs over NCCL."""

import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as distributed
from ray.experimental import internal_kv

from elinvar.backend.base import DeviceRows
from elinvar.errors import SetupError
from elinvar.model.parallel import Shard

# A hung shard is found by pings, so the collective itself waits for any stage, however slow.
_TIMEOUT = timedelta(days=1)


class _RendezvousStore(distributed.Store):  # type: ignore[misc]
    """The store in which ranks find each other's addresses, kept in Ray's key-value store.

    PyTorch's own store would open another port, and look up its clients in DNS.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._prefix = f"elinvar/{name}/"

    def set(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        while (value := internal_kv._internal_kv_get(self._prefix + key)) is None:
            time.sleep(0.05)
        return bytes(value)

    def check(self, keys: Sequence[str]) -> bool:
        return all(internal_kv._internal_kv_exists(self._prefix + key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class TorchCollective:
    """A shard's collective, over torch.distributed.

    It gathers within its stage, and passes rows to the same rank of the next stage.
    """

    def __init__(self, shard: Shard, rendezvous_id: str, host: str, on_gpu: bool) -> None:
        torch.set_num_threads(1)
        self._store = _RendezvousStore(rendezvous_id)
        self._shard = shard
        self._host = host
        self._device = "cuda" if on_gpu else "cpu"
        if on_gpu:
            _prepare_nccl(host)
        self._tensor_group = self._join(f"stage {shard.stage}", shard.rank, shard.ranks)
        self._pipeline_group = self._join(f"rank {shard.rank}", shard.stage, shard.stages)
        self._pending_sends: list[Any] = []
        if on_gpu:
            self._connect()

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        """Joins each rank's [tokens, widths[rank]] into [tokens, sum(widths)]."""
        if not len(rows):
            return self._rows(0, sum(widths))
        # Only equal sizes can be gathered.
        own = self._copy(rows, max(widths))
        parts = [torch.empty_like(own) for _ in widths]
        self._tensor_group.allgather([parts], [own]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def send(self, rows: DeviceRows) -> None:
        """Starts sending rows to the next stage."""
        copy = self._copy(rows, rows.shape[1])
        self._pending_sends.append(self._pipeline_group.send([copy], self._shard.stage + 1, 0))

    def flush(self) -> None:
        """Waits until all that was sent has been received."""
        for sent in self._pending_sends:
            sent.wait()
        self._pending_sends.clear()

    def receive(self, count: int, width: int) -> DeviceRows:
        rows = self._rows(count, width)
        self._pipeline_group.recv([rows], self._shard.stage - 1, 0).wait()
        return rows

    def _connect(self) -> None:
        """NCCL connects and takes its memory at first use, which must come before the cache is sized."""
        row = self._rows(1, 1)
        if self._tensor_group is not None:
            self.all_gather(row, [1] * self._shard.ranks)
        if self._shard.stage > 0:
            self.receive(1, 1)
        if not self._shard.is_last:
            self.send(row)
        self.flush()

    def _rows(self, count: int, width: int) -> Any:
        return torch.zeros((count, width), dtype=torch.float32, device=self._device)

    def _copy(self, rows: DeviceRows, width: int) -> Any:
        """The rows as a new tensor of [tokens, width], padded with zeros."""
        copy = self._rows(len(rows), width)
        target = copy if torch.is_tensor(rows) else copy.numpy()
        target[:, : rows.shape[1]] = rows
        return copy

    def _join(self, name: str, rank: int, size: int) -> Any:
        """Joins a process group. A group of one needs none."""
        if size == 1:
            return None
        store = distributed.PrefixStore(name, self._store)
        if self._device == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            return distributed.ProcessGroupNCCL(store, rank, size, options)
        # Left alone, Gloo would listen wherever the host name resolves, not where Ray reaches this node.
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self._host)]
        options._timeout = _TIMEOUT
        options._threads = 1
        return distributed.ProcessGroupGloo(store, rank, size, options)


def _prepare_nccl(host: str) -> None:
    if not (distributed.is_nccl_available() and torch.cuda.is_available()):
        raise SetupError("a model split over GPUs needs an NVIDIA driver, and a PyTorch with CUDA and NCCL")
    # Left alone, NCCL would listen on an outside interface, even beside a Ray that keeps to loopback.
    if interface := find_interface(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def find_interface(host: str) -> str | None:
    """The name of the network interface that has this address."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return name
    # The loopback interface lists only the first of its addresses.
    return find_interface("127.0.0.1") if host.startswith("127.") and host != "127.0.0.1" else None
