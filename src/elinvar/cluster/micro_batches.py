"""Cuts a step so that pipeline stages can work on different parts of it at once."""

from collections.abc import Sequence

from elinvar.backend.base import Span


def micro_batches(spans: Sequence[Span], count: int) -> list[list[Span]]:
    """Cuts a batch into runs of nearly equal length. Tokens and rows of logits keep their order."""
    size = -(-sum(len(span.tokens) for span in spans) // count)
    batches: list[list[Span]] = []
    room = 0
    for tokens, position, outputs, tables in spans:
        while tokens:
            if not room:
                batches.append([])
                room = size
            head, tokens = tokens[:room], tokens[room:]
            batches[-1].append(Span(head, position, min(len(head), max(0, outputs - len(tokens))), tables))
            position, room = position + len(head), room - len(head)
    return batches
