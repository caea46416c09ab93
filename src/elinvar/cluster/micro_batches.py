"""Cuts a step so that pipeline stages can work on different parts of it at once."""

import math
from collections.abc import Sequence

from elinvar.backend.base import Span

# Every micro-batch reads all of a stage's weights, so one this small is not worth cutting again.
_MIN_TOKENS = 48


def micro_batch_count(spans: Sequence[Span], stages: int) -> int:
    """One for each stage if there are as many sequences, and up to two if there are enough tokens."""
    if stages == 1:
        return 1
    tokens = sum(len(span.tokens) for span in spans)
    by_sequences = min(stages, len(spans))
    by_tokens = min(2 * stages, tokens // _MIN_TOKENS)
    return max(by_sequences, by_tokens)


def micro_batches(spans: Sequence[Span], count: int) -> list[list[Span]]:
    """Cuts a batch into runs of nearly equal length. Tokens and rows of logits keep their order."""
    size = math.ceil(sum(len(span.tokens) for span in spans) / count)
    batches: list[list[Span]] = []
    room = 0
    for tokens, position, outputs, tables, *_ in spans:
        while tokens:
            if not room:
                batches.append([])
                room = size
            head = tokens[:room]
            tokens = tokens[room:]
            own_outputs = min(len(head), max(0, outputs - len(tokens)))
            batches[-1].append(Span(head, position, own_outputs, tables))
            position += len(head)
            room -= len(head)
    return batches
