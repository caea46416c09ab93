"""The reserved place of one replica."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elinvar.backend.devices import needs_gpu
from elinvar.errors import SetupError
from elinvar.worker.messages import Load

_PLACING_SECONDS = 20


class Group:
    """Removing it ends every actor in it, even a frozen one. It may be sent to an actor."""

    def __init__(self, load: Load, neighbours: int) -> None:
        self.load = load
        self.neighbours = neighbours
        self._gpus = int(needs_gpu(load.options.device))
        self._reserved = placement_group(
            [{"CPU": load.options.threads, "GPU": self._gpus}] * load.options.shards, strategy="SPREAD"
        )

    def wait(self) -> None:
        if not self._reserved.wait(_PLACING_SECONDS):
            options, free = self.load.options, ray.available_resources().get("CPU", 0)
            raise SetupError(
                f"a replica needs {options.shards} times {options.threads} CPUs{' and a GPU' * self._gpus}, "
                "but the cluster has "
                f"{free:g} CPUs free; "
                "add nodes, or end other jobs"
            )

    def start(self, kind: type, bundle: int, *arguments: object, holds_weights: bool) -> Any:
        """An actor whose long calls leave room for a ping."""
        where = PlacementGroupSchedulingStrategy(self._reserved, bundle)
        return (
            ray.remote(kind)
            .options(
                num_cpus=0, num_gpus=self._gpus * holds_weights, max_concurrency=4, scheduling_strategy=where
            )
            .remote(*arguments)
        )

    def remove(self) -> None:
        if ray.is_initialized():
            remove_placement_group(self._reserved)
