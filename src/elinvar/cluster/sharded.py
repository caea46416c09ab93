"""A model in several processes, behind the interfaces of a model in one."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayError

from elinvar.backend.base import SampleRequest, SampleResult, Span
from elinvar.cluster.group import Group
from elinvar.cluster.micro_batches import micro_batch_count, micro_batches
from elinvar.cluster.shard import ShardActor
from elinvar.errors import SetupError, UnavailableError
from elinvar.model.adapter import Adapter
from elinvar.model.parallel import Shard
from elinvar.worker.messages import WeightsSource
from elinvar.worker.runner import RunnerInfo

_LAUNCH_SECONDS = 120


class ShardedRunner:
    """A `Runner`, and once compiled its own `Program`."""

    def __init__(self, group: Group) -> None:
        options = group.load.options
        self._options = options
        ranks = options.tensor_parallel_size
        stages = options.pipeline_parallel_size
        shards = [Shard(rank, ranks, stage, stages) for stage in range(stages) for rank in range(ranks)]
        self._actors = [
            group.start(ShardActor, index, shard, holds_weights=True) for index, shard in enumerate(shards)
        ]
        self._sampler = self._actors[-ranks]  # The first rank of the last stage.
        self._copies: list[tuple[int, int, int]] = []
        self._recurrent: list[int] = []
        self._block_bytes: list[tuple[int, ...]] = []
        """Each shard's, for each cache group."""
        self._patience = options.worker_timeout
        self._call_patiently("load", group.load, group.neighbours, uuid.uuid4().hex)

    def info(self) -> RunnerInfo:
        shards: list[RunnerInfo] = self._call_patiently("info")
        self._block_bytes = [memory.block_bytes for shard in shards for memory in shard.memories]
        return RunnerInfo.of_shards(shards)

    def compile(self, blocks: Sequence[int]) -> "ShardedRunner":
        self._recurrent = self._call_patiently("compile", blocks)[0]
        return self

    def add_weights(self, key: str, source: WeightsSource) -> RunnerInfo:
        return RunnerInfo.of_shards(self._call_to_the_end("add_weights", key, source))

    def drop_weights(self, key: str) -> None:
        self._call_all("drop_weights", key)

    def add_adapter(self, adapter: Adapter) -> None:
        self._call_to_the_end("add_adapter", adapter)

    def drop_adapter(self, digest: str) -> None:
        self._call_all("drop_adapter", digest)

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._copies.append((group, source, target))

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        """Every shard's part, one after another."""
        return np.concatenate(self._call_all("read_block", group, block))

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None:
        parts = np.split(data, np.cumsum([sizes[group] for sizes in self._block_bytes[:-1]]))
        calls = zip(self._actors, parts, strict=True)
        self._results([actor.write_block.remote(group, block, part) for actor, part in calls])

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest]
    ) -> tuple[list[int], list[SampleResult]]:
        """Every stage takes the micro-batches in order, each as soon as the stage before is done with it."""
        count = micro_batch_count(spans, self._options.pipeline_parallel_size)
        batches = micro_batches(spans, count, self._recurrent)
        calls = [
            actor.step.remote(batches, self._copies, requests if actor is self._sampler else ())
            for actor in self._actors
        ]
        self._copies = []
        replies = self._results(calls)
        faults = {fault for own_faults, _ in replies for fault in own_faults}
        return sorted(faults), [result for _, results in replies for result in results]

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        if not requests:
            return []
        (results,) = self._results([self._sampler.sample.remote(requests)])
        return list(results)

    def wait_for_a_loss(self) -> None:
        ray.wait([actor.live.remote() for actor in self._actors])

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return self._results([getattr(actor, method).remote(*arguments) for actor in self._actors])

    def _call_to_the_end(self, method: str, *arguments: object) -> list[Any]:
        """Waits for every shard even if one refuses, so that a drop that follows finds all that was added."""
        calls = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        try:
            return self._results(calls)
        except SetupError:
            ray.wait(calls, num_returns=len(calls))
            raise

    def _call_patiently(self, method: str, *arguments: object) -> list[Any]:
        """For start-up: importing a library or compiling a kernel holds the GIL, and so holds up pings."""
        self._patience = max(self._options.worker_timeout, _LAUNCH_SECONDS)
        results = self._call_all(method, *arguments)
        self._patience = self._options.worker_timeout
        return results

    def _results(self, calls: list[Any]) -> list[Any]:
        """Waits for calls. One may take any time, as long as every shard still answers pings."""
        try:
            pending = calls
            while pending:
                done, pending = ray.wait(pending, timeout=self._options.worker_timeout / 4)
                for result in ray.get(done):
                    if isinstance(result, SetupError):
                        raise result
                if not done:
                    ray.get([actor.ping.remote() for actor in self._actors], timeout=self._patience)
            return list(ray.get(calls))
        except RayError as error:
            raise UnavailableError(f"a shard was lost or has hung: {error}") from error
