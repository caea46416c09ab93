"""Runs the tests on real Ray, in a network namespace that has nothing but loopback.

Ray contacts outside addresses unless it is told otherwise, and here it could not even then.
"""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from elinvar.backend.base import Span
from elinvar.cluster.micro_batches import micro_batches
from elinvar.frontend.router import Router
from tests.support.processes import isolated
from tests.support.server import run


@pytest.mark.slow
# Each inner test has its own limit. This one only catches a pytest that hangs between them.
@pytest.mark.timeout(2 * 3600)
def test_on_ray(small_model):
    tests = Path(__file__).with_name("isolated.py")
    command = isolated(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=900", tests)
    assert subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode == 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--tensor-parallel-size", "only 2 KV heads"), ("--pipeline-parallel-size", "only 2 layers")],
)
def test_an_impossible_layout_is_refused_before_ray_starts(tiny_model, flag, words):
    result = run("serve", tiny_model, "--port", 0, flag, 3)
    assert result.returncode == 1 and words in result.stderr


def test_requests_follow_their_prefix_until_its_replica_is_much_busier(tiny_llm):
    class Replica:
        def __init__(self):
            self.requests = set()

    router, replicas = Router(), [Replica(), Replica()]

    def route(prompt):
        chosen = router.choose(tiny_llm._input_processor.completions(prompt, None)[0], replicas)
        chosen.requests.add(object())
        return replicas.index(chosen)

    assert [route([token] * 8) for token in range(5, 9)] == [0, 1, 0, 1]
    assert [route([9] * 400 + [token]) for token in range(5, 11)] == [0, 0, 0, 0, 1, 1]


def test_micro_batches_keep_every_token_and_row_in_order():
    def flat(spans):
        return [
            (s.tables, s.position + i, t, i >= len(s.tokens) - s.outputs)
            for s in spans
            for i, t in enumerate(s.tokens)
        ]

    rng = random.Random(0)
    for _ in range(300):
        sizes = [rng.randint(1, 20) for _ in range(rng.randint(1, 5))]
        spans = [
            Span(rng.sample(range(99), size), rng.randrange(9), rng.randint(0, size), [[i]])
            for i, size in enumerate(sizes)
        ]
        batches = micro_batches(spans, count := rng.randint(1, 6))
        assert len(batches) <= count and flat(span for batch in batches for span in batch) == flat(spans)


def test_micro_batches_hand_state_on_and_keep_drafts_together():
    def run(spans):
        """For each block of state: the tokens that it has seen, and how many it can take back."""
        blocks = {100 * index: ([], 0) for index in range(5)}
        for span in spans:
            source, *snapshots, target = span.tables[1]
            seen, drafts = blocks[source]
            assert not drafts and span.drafts < len(span.tokens) and span.tables[0] == [7, 8, 9]
            for checkpoint, block in zip(span.checkpoints, snapshots, strict=True):
                assert 0 < checkpoint - span.position <= len(span.tokens) - span.drafts
                blocks[block] = (seen + span.tokens[: checkpoint - span.position], 0)
            blocks[target] = (seen + span.tokens, span.drafts)
        return blocks

    rng = random.Random(0)
    for _ in range(300):
        spans = []
        for first in range(0, 100 * rng.randint(1, 5), 100):
            tokens = rng.sample(range(99), rng.randint(1, 20))
            drafts = rng.choice([0, rng.randrange(len(tokens))])
            points = tuple(10 + at for at in range(1, len(tokens) - drafts + 1) if rng.random() < 0.2)
            table = [first, *range(first + 2, first + 2 + len(points)), first + rng.randrange(2)]
            spans.append(Span(tokens, 10, drafts + 1, [[7, 8, 9], table], points, drafts))
        batches = micro_batches(spans, count := rng.randint(1, 6), recurrent=[1])
        pieces = [span for batch in batches for span in batch]
        assert len(batches) <= count and run(pieces) == run(spans)
        assert sum(piece.outputs for piece in pieces) == sum(span.outputs for span in spans)
