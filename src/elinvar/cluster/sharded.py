"""A model in several processes, behind the interfaces of a model in one."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from elinvar.backend.base import SampleRequest, SampleResult, Span
from elinvar.cluster.group import Group
from elinvar.cluster.micro_batches import micro_batches
from elinvar.cluster.shard import ShardActor
from elinvar.errors import SetupError, UnavailableError
from elinvar.model.parallel import Shard
from elinvar.worker.runner import Facts

# Every micro-batch reads all of a stage's weights, so one this small is not worth cutting again.
_MICRO_BATCH_TOKENS = 48
_LAUNCH_SECONDS = 120


class ShardedRunner:
    """A `Runner`, and once compiled its own `Program`."""

    def __init__(self, group: Group) -> None:
        self._options = options = group.load.options
        ranks, stages = options.tensor_parallel_size, options.pipeline_parallel_size
        shards = [Shard(rank, ranks, stage, stages) for stage in range(stages) for rank in range(ranks)]
        self._actors = [
            group.start(ShardActor, bundle, shard, holds_weights=True) for bundle, shard in enumerate(shards)
        ]
        self._sampler = self._actors[-ranks]
        self._copies: list[tuple[int, int, int]] = []
        # Importing a library holds the GIL, and so holds up pings.
        self._patience = max(options.worker_timeout, _LAUNCH_SECONDS)
        self._call_all("load", group.load, group.neighbours, uuid.uuid4().hex)
        self._patience = options.worker_timeout

    def facts(self) -> Facts:
        everyone: list[Facts] = self._call_all("facts")
        digests = {name: digest for facts in everyone for name, digest in facts.tensor_digests.items()}
        tightest = min(everyone, key=lambda facts: facts.free_bytes // facts.block_bytes)
        if any(
            facts.arithmetic != tightest.arithmetic or not facts.tensor_digests.items() <= digests.items()
            for facts in everyone
        ):
            raise SetupError(
                "the shards have different weights or releases; give every machine the same files"
            )
        return replace(
            tightest,
            tensor_digests=digests,
            description=f"{len(everyone)} shards with {tightest.description} each",
        )

    def compile(self, blocks: int) -> "ShardedRunner":
        self._call_all("compile", blocks)
        return self

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._copies.append((group, source, target))

    def step(
        self, spans: Sequence[Span], draws: Sequence[SampleRequest]
    ) -> tuple[list[int], list[SampleResult]]:
        """Every stage takes the micro-batches in order, each as soon as the stage before is done with it."""
        stages, tokens = self._options.pipeline_parallel_size, sum(len(span.tokens) for span in spans)
        count = (
            1 if stages == 1 else max(min(stages, len(spans)), min(2 * stages, tokens // _MICRO_BATCH_TOKENS))
        )
        copies, self._copies = self._copies, []
        batches = micro_batches(spans, count)
        results = self._results(
            [
                actor.step.remote(batches, copies, draws if actor is self._sampler else ())
                for actor in self._actors
            ]
        )
        return sorted({fault for faults, _ in results for fault in faults}), [
            choice for _, choices in results for choice in choices
        ]

    def sample(self, draws: Sequence[SampleRequest]) -> list[SampleResult]:
        choices: list[SampleResult] = self._results([self._sampler.sample.remote(draws)])[0] if draws else []
        return choices

    def wait_for_a_loss(self) -> None:
        ray.wait([actor.live.remote() for actor in self._actors])

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return self._results([getattr(actor, method).remote(*arguments) for actor in self._actors])

    def _results(self, calls: list[Any]) -> list[Any]:
        """A call may take any time, as long as every shard still answers pings."""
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
