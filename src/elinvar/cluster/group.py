"""A replica's placement group: the CPUs and GPUs that Ray reserves for it."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elinvar.backend.devices import needs_gpu
from elinvar.errors import SetupError
from elinvar.worker.messages import Load

_PLACING_SECONDS = 20


class Group:
    """A placement group with one bundle for each shard. It may be sent to an actor.

    Removing it ends every actor in it, even a frozen one.
    """

    def __init__(self, load: Load, neighbours: int) -> None:
        self.load = load
        self.neighbours = neighbours
        """The processes that share a node's memory, this one included."""
        self._gpus_per_bundle = 1 if needs_gpu(load.options.device) else 0
        bundle = {"CPU": load.options.threads, "GPU": self._gpus_per_bundle}
        self._placement_group = placement_group([bundle] * load.options.shards, strategy="SPREAD")

    def wait(self) -> None:
        """Waits until Ray has placed the bundles, and raises if it cannot."""
        if self._placement_group.wait(_PLACING_SECONDS):
            return
        options = self.load.options
        gpu = " and a GPU" if self._gpus_per_bundle else ""
        free = ray.available_resources().get("CPU", 0)
        raise SetupError(
            f"a replica needs {options.shards} times {options.threads} CPUs{gpu}, but the cluster has "
            f"{free:g} CPUs free; add nodes, or end other jobs"
        )

    def start(self, actor_class: type, bundle: int, *arguments: object, holds_weights: bool) -> Any:
        """Starts an actor in a bundle. It takes several calls at once, so it answers pings during a step."""
        configured = ray.remote(actor_class).options(
            num_cpus=0,
            num_gpus=self._gpus_per_bundle if holds_weights else 0,
            max_concurrency=4,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, bundle),
        )
        return configured.remote(*arguments)

    def remove(self) -> None:
        if ray.is_initialized():
            remove_placement_group(self._placement_group)
