"""A replica's placement group: the CPUs and GPUs that Ray reserves for it."""

import logging
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elinvar.backend.devices import needs_gpu
from elinvar.errors import SetupError
from elinvar.worker.messages import Load

_log = logging.getLogger(__name__)

_PLACING_SECONDS = 20
# Ray places a group at once if it has room. This is time for a replaced replica's processes to end.
_WHOLE_STAGES_SECONDS = 5


class Group:
    """A placement group with room for each shard. It may be sent to an actor.

    Shards on CPUs are spread out, since each node adds its memory's bandwidth. Those on GPUs are packed,
    and the ranks of a stage share a bundle, and so a node: they exchange rows four times a layer.

    Removing it ends every actor in it, even a frozen one.
    """

    def __init__(self, load: Load, neighbours: int) -> None:
        self.load = load
        self.neighbours = neighbours
        """The processes that share a node's memory, this one included."""
        self._gpus_per_shard = 1 if needs_gpu(load.options.device) else 0
        self._shards_per_bundle = load.options.tensor_parallel_size if self._gpus_per_shard else 1
        self._is_removed = False
        self._placement_group = self._reserve()

    def wait(self) -> None:
        """Waits until Ray has placed the bundles, and raises if it cannot."""
        if self._shards_per_bundle > 1 and not self._placement_group.wait(_WHOLE_STAGES_SECONDS):
            self._divide_stages()
        if self._placement_group.wait(_PLACING_SECONDS):
            return
        options = self.load.options
        gpu = " and a GPU" if self._gpus_per_shard else ""
        free = ray.available_resources()
        free_gpus = f" and {free.get('GPU', 0):g} GPUs" if self._gpus_per_shard else ""
        raise SetupError(
            f"a replica needs {options.shards} times {options.threads} CPUs{gpu}, but the cluster has "
            f"{free.get('CPU', 0):g} CPUs{free_gpus} free; add nodes, or end other jobs"
        )

    def start(self, actor_class: type, shard: int, *arguments: object, holds_weights: bool) -> Any:
        """Starts an actor where a shard belongs. Shards are numbered by stage, and then by rank.

        It takes several calls at once, so it answers pings during a step.
        """
        bundle = shard // self._shards_per_bundle
        configured = ray.remote(actor_class).options(
            num_cpus=0,
            num_gpus=self._gpus_per_shard if holds_weights else 0,
            max_concurrency=4,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement_group, bundle),
        )
        return configured.remote(*arguments)

    def remove(self) -> None:
        self._is_removed = True
        if ray.is_initialized():
            remove_placement_group(self._placement_group)

    def _reserve(self) -> Any:
        options = self.load.options
        assert options.threads
        shards = self._shards_per_bundle
        bundle = {"CPU": shards * options.threads, "GPU": shards * self._gpus_per_shard}
        strategy = "PACK" if self._gpus_per_shard else "SPREAD"
        return placement_group([bundle] * (options.shards // shards), strategy=strategy)

    def _divide_stages(self) -> None:
        """Asks for each GPU singly."""
        _log.warning("The nodes have no room for whole stages, so ranks may be on different nodes")
        remove_placement_group(self._placement_group)
        self._shards_per_bundle = 1
        self._placement_group = self._reserve()
        if self._is_removed:  # Meanwhile, by another thread.
            self.remove()
