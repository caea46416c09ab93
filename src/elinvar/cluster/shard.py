"""The actor that holds one shard's weights and its part of the caches."""

import threading
from collections.abc import Sequence

import numpy as np
import ray
from numpy.typing import NDArray

from elinvar.backend.base import SampleRequest, SampleResult, Span, StateShape
from elinvar.backend.devices import needs_gpu
from elinvar.checkpoint.locate import locate
from elinvar.cluster.micro_batches import run_micro_batches
from elinvar.errors import SetupError
from elinvar.model.adapter import Adapter
from elinvar.model.parallel import Shard
from elinvar.worker.messages import Load, WeightsSource
from elinvar.worker.runner import LocalRunner, RunnerInfo
from elinvar.worker.variants import refusing_updates


class ShardActor:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def ping(self) -> None:
        pass

    def live(self) -> None:
        """Never returns, so its caller learns when this process ends."""
        threading.Event().wait()

    def load(self, load: Load, neighbours: int, rendezvous: str) -> SetupError | None:
        """Loads the weights. A refusal is returned, since Ray would wrap a raised one in a traceback."""
        from elinvar.cluster.collective import TorchCollective

        host = ray.util.get_node_ip_address()
        try:
            self._collective = TorchCollective(self._shard, rendezvous, host, needs_gpu(load.options.device))
            folder = locate(load.model, load.options.revision)
            self._runner = LocalRunner(
                folder, load.options, lambda done: None, self._shard, self._collective, neighbours
            )
        except SetupError as error:
            return SetupError(f"on {host}: {error}")
        return None

    def info(self) -> RunnerInfo:
        return self._runner.info()

    def compile(self, blocks: Sequence[int]) -> list[int]:
        """Returns the indices of the recurrent cache groups."""
        self._program = self._runner.compile(blocks)
        shapes = self._runner.cache_shapes
        return [group for group, shape in enumerate(shapes) if isinstance(shape, StateShape)]

    def add_weights(self, key: str, source: WeightsSource) -> RunnerInfo | SetupError:
        try:
            with refusing_updates():
                return self._runner.add_weights(key, source)
        except SetupError as error:
            return SetupError(f"on {ray.util.get_node_ip_address()}: {error}")

    def drop_weights(self, key: str) -> None:
        self._runner.drop_weights(key)

    def add_adapter(self, adapter: Adapter) -> SetupError | None:
        try:
            with refusing_updates():
                self._runner.add_adapter(adapter)
        except SetupError as error:
            return SetupError(f"on {ray.util.get_node_ip_address()}: {error}")
        return None

    def drop_adapter(self, digest: str) -> None:
        self._runner.drop_adapter(digest)

    def step(
        self,
        micro_batches: list[list[Span]],
        copies: list[tuple[int, int, int]],
        requests: Sequence[SampleRequest],
    ) -> tuple[list[int], list[SampleResult]]:
        for group, source, target in copies:
            self._program.copy_block(group, source, target)
        faults = run_micro_batches(self._program, micro_batches, self._shard)
        self._collective.flush()
        return faults, self.sample(requests)

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        return self._program.read_block(group, block)

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        self._program.write_block(group, block, data)

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        return self._program.sample(requests)
