"""Fits a layout to a cluster. Each replica gets a placement group, with room for each shard."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace

from elinvar.backend.devices import count_gpus, needs_gpu
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.hub import commit_of
from elinvar.cluster.connection import connect
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress, read_model
from elinvar.request.options import EngineOptions
from elinvar.system import usable_cores
from elinvar.worker import messages
from elinvar.worker.build import Built, build_engine
from elinvar.worker.launcher import Exit, Worker

_MOST_THREADS = 1024


class OnRay:
    """The placement of an engine on Ray. Making one connects, and checks that the layout fits."""

    def __init__(self, model: str, folder: ModelFolder, options: EngineOptions) -> None:
        architecture = read_model(folder, None, options.task)
        architecture.check_layout(options.tensor_parallel_size, options.pipeline_parallel_size)
        processes = options.replicas * options.shards
        on_gpus = needs_gpu(options.device)
        connect(
            options.ray_address,
            max(usable_cores(), processes * (options.threads or 1)),
            count_gpus() if on_gpus else 0,
        )
        import ray

        if on_gpus and (gpus := ray.cluster_resources().get("GPU", 0)) < processes:
            raise SetupError(f"the layout needs {processes} GPUs, but the cluster has {gpus:g}")
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus = [int(node.get("CPU", 0)) for node in resources]
        asked = options.threads
        if on_gpus and not asked:
            asked = _threads_beside_gpus(resources, processes)
        options = replace(options, threads=_threads(cpus, processes, asked))
        if folder.tokenizer_path and (options.ray_address is None or os.path.exists(options.tokenizer or "")):
            options = replace(options, tokenizer=str(folder.tokenizer_path))
        if options.ray_address is None or os.path.exists(os.path.expanduser(model)):
            self.load = messages.Load(str(folder.root), options)
        else:
            # Each machine downloads for itself, and must get the same commit.
            self.load = messages.Load(model, replace(options, revision=commit_of(folder.root)))
        self._folder = folder
        nodes = len([count for count in cpus if count])
        self._neighbours = 1 if on_gpus else math.ceil(processes / nodes)

    def launch(
        self,
        load: messages.Load,
        on_report: Callable[[messages.Report], None],
        on_exit: Callable[[Exit], None],
    ) -> Worker:
        """Reserves room for one replica, and returns the handle that starts it."""
        from elinvar.cluster.replica import RayWorker

        return RayWorker(load, self._neighbours, on_report, on_exit)

    def build_here(self, on_progress: OnProgress) -> Built:
        """Builds an engine in this process, with its shards on Ray."""
        from elinvar.cluster.group import Group
        from elinvar.cluster.sharded import ShardedRunner

        group = Group(self.load, self._neighbours)
        try:
            group.wait()
            built = build_engine(self._folder, self.load.options, lambda: ShardedRunner(group))
        except BaseException:
            group.remove()
            raise
        weakref.finalize(built.engine, group.remove)
        return built


def _threads_beside_gpus(nodes: list[dict[str, float]], processes: int) -> int:
    """The most threads with which a node runs out of GPUs before CPUs. More would force ranks apart."""
    shares = [node.get("CPU", 0) // min(node["GPU"], processes) for node in nodes if node.get("GPU")]
    return max(1, min(int(min(shares)), _MOST_THREADS))


def _threads(cpus: list[int], processes: int, asked: int | None) -> int:
    """Threads for each process on nodes with these `cpus`: those asked for, or else the most that fit."""
    most = min(max(cpus, default=0), _MOST_THREADS)
    candidates = [asked] if asked else range(most, 0, -1)
    for threads in candidates:
        if sum(count // threads for count in cpus) >= processes:
            return threads
    raise SetupError(
        f"the layout needs {processes} processes of {asked or 1} CPUs each, but the cluster's nodes have "
        f"{cpus} CPUs; add nodes, or lower --replicas, the parallel sizes or --threads"
    )
