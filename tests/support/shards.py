"""Runs a model's shards as threads, over a collective made of queues."""

import queue
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import product
from unittest import mock

import numpy as np

from elinvar.backend.base import Span, StateShape
from elinvar.checkpoint.locate import locate
from elinvar.cluster.micro_batches import micro_batches, run_micro_batches
from elinvar.model.parallel import Shard
from elinvar.request.options import EngineOptions
from elinvar.worker.runner import LocalRunner, RunnerInfo


def make_links(ranks, stages):
    """A queue for each (stage, sender, receiver), and one for each (stage, rank) from the stage before.

    All are made before the threads start: two that met on a missing key could each make their own.
    """
    within = product(range(stages), range(ranks), range(ranks))
    between = product(range(1, stages), range(ranks))
    return {key: queue.SimpleQueue() for key in (*within, *between)}


@dataclass
class Queues:
    shard: Shard
    links: dict

    def all_gather(self, rows, widths):
        stage, own = self.shard.stage, self.shard.rank
        for rank in range(len(widths)):
            self.links[stage, own, rank].put(np.array(rows))
        return np.hstack([self.links[stage, rank, own].get(timeout=60) for rank in range(len(widths))])

    def send(self, rows):
        self.links[self.shard.stage + 1, self.shard.rank].put(np.array(rows))

    def receive(self, count, width):
        return self.links[self.shard.stage, self.shard.rank].get(timeout=60)


class ThreadedRunner:
    """Stands in for `ShardedRunner`. Each step is cut into as many micro-batches as `count()` says."""

    def __init__(self, folder, options, ranks, stages, count=lambda: 1):
        links = make_links(ranks, stages)
        self._shards = [Shard(rank, ranks, stage, stages) for stage in range(stages) for rank in range(ranks)]
        self._runners = [
            LocalRunner(folder, options, lambda done: None, shard, Queues(shard, links))
            for shard in self._shards
        ]
        self._ranks = ranks
        self._count = count
        shapes = self._runners[0].cache_shapes
        self.groups = range(len(shapes))
        self.recurrent = [group for group in self.groups if isinstance(shapes[group], StateShape)]

    def info(self):
        return RunnerInfo.of_shards([runner.info() for runner in self._runners])

    def compile(self, blocks):
        self.programs = [runner.compile(blocks) for runner in self._runners]
        self.pools = [pool for program in self.programs for pool in program.pools]
        return self

    def add_adapter(self, adapter):
        for runner in self._runners:
            runner.add_adapter(adapter)

    def copy_block(self, *blocks):
        for program in self.programs:
            program.copy_block(*blocks)

    def step(self, spans, requests):
        batches = micro_batches(spans, self._count(), self.recurrent)
        with ThreadPoolExecutor(len(self._shards)) as pool:
            running = [
                pool.submit(run_micro_batches, program, batches, shard)
                for program, shard in zip(self.programs, self._shards, strict=True)
            ]
            # The first to fail has the cause. The others only time out waiting for it.
            faults = [future.result() for future in as_completed(running)]
        return sorted(set().union(*faults)), self.sample(requests)

    def sample(self, requests):
        return self.programs[-self._ranks].sample(requests)


def sharded_logits(model, tokens, ranks=1, stages=1, **options):
    runner = ThreadedRunner(locate(str(model)), EngineOptions(threads=1, **options), ranks, stages)
    tables = [[0, 0] if group in runner.recurrent else list(range(8)) for group in runner.groups]
    runner.compile([max(table) + 1 for table in tables]).step([Span(tokens, 0, 5, tables)], ())
    return runner.programs[-1].logits().tobytes()


def in_shards(ranks, stages, count):
    """A context in which `LLM` loads its model as shards."""
    return mock.patch(
        "elinvar.frontend.placement.LocalRunner",
        lambda folder, options, on_progress: ThreadedRunner(folder, options, ranks, stages, count),
    )
