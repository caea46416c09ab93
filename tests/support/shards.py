"""Runs a model's shards as threads, over a collective made of queues."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from elinvar.backend.base import Span, StateShape
from elinvar.checkpoint.locate import locate
from elinvar.model.parallel import Shard
from elinvar.request.options import EngineOptions
from elinvar.worker.runner import LocalRunner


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


def sharded_logits(model, tokens, ranks=1, stages=1, **options):
    folder, links = locate(str(model)), defaultdict(queue.SimpleQueue)
    options = EngineOptions(threads=1, **options)
    shards = [Shard(rank, ranks, stage, stages) for stage in range(stages) for rank in range(ranks)]
    runners = [
        LocalRunner(folder, options, lambda done: None, shard, Queues(shard, links)) for shard in shards
    ]
    tables = [
        [0, 0] if isinstance(shape, StateShape) else list(range(8)) for shape in runners[0].cache_shapes
    ]
    programs = [runner.compile([max(table) + 1 for table in tables]) for runner in runners]
    span = Span(tokens, 0, 5, tables)
    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(lambda program: program.step([span]), programs))
    return programs[-1].logits().tobytes()
