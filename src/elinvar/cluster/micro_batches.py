"""Cuts a step so that pipeline stages can work on different parts of it at once."""

import bisect
import math
from collections.abc import Collection, Sequence

import numpy as np

from elinvar.backend.base import LocalProgram, Span
from elinvar.model.parallel import Shard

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


def micro_batches(spans: Sequence[Span], count: int, recurrent: Collection[int] = ()) -> list[list[Span]]:
    """Cuts a batch into runs of nearly equal length. Tokens and rows of logits keep their order.

    `recurrent` has the indices of the recurrent cache groups.
    """
    size = math.ceil(sum(len(span.tokens) for span in spans) / count)
    batches: list[list[Span]] = []
    room = 0
    for span in spans:
        rest: Span | None = span
        while rest:
            if room <= 0:
                batches.append([])
                room = size
            head, rest = _cut(rest, room, recurrent)
            batches[-1].append(head)
            room -= len(head.tokens)
    return batches


def run_micro_batches(program: LocalProgram, batches: Sequence[Sequence[Span]], shard: Shard) -> list[int]:
    """Returns the whole step's faults, and leaves all its logits with the shard that samples."""
    keeps_logits = shard.is_last and shard.rank == 0 and len(batches) > 1
    faults: list[int] = []
    logits = []
    start = 0
    for spans in batches:
        own_faults, _ = program.step(spans, ())
        faults += [start + fault for fault in own_faults]
        start += sum(len(span.tokens) for span in spans)
        if keeps_logits:
            logits.append(program.logits())
    if logits:
        program.set_logits(np.concatenate(logits))
    return faults


def _cut(span: Span, count: int, recurrent: Collection[int]) -> tuple[Span, Span | None]:
    """The first `count` tokens, and the rest if there is any.

    State can take back only the drafts of its last span, so they stay with the token before them.
    """
    left = len(span.tokens) - count
    if left <= span.drafts:
        return span, None
    middle = span.position + count
    early = bisect.bisect(span.checkpoints, middle)
    head_tables = list(span.tables)
    rest_tables = list(span.tables)
    for group in recurrent:
        source, *snapshots, target = span.tables[group]
        head_tables[group] = [source, *snapshots[:early], target]
        rest_tables[group] = [target, *snapshots[early:], target]
    head_outputs = max(0, span.outputs - left)
    rest_outputs = span.outputs - head_outputs
    head = Span(span.tokens[:count], span.position, head_outputs, head_tables, span.checkpoints[:early])
    rest = Span(span.tokens[count:], middle, rest_outputs, rest_tables, span.checkpoints[early:], span.drafts)
    return head._replace(variant=span.variant), rest._replace(variant=span.variant)
