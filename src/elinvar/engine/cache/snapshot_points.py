"""Chooses where a sequence's recurrent state is worth a snapshot.

State cannot be rolled back, so a later request can only resume at a snapshot within the prefix that it
shares. Each is as large as a running sequence's state, so they are few.
"""

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.sequence import Sequence

MIN_PREFIX = BLOCK_SIZE
"""A shorter prefix is computed again, as it is without recurrent layers."""

RETOKENIZED = 3
"""How many of a text's last tokens may change when the text is extended."""

REWRITTEN = 8
"""How many of an answer's last tokens may be missing when it comes back, as a stop string is."""

_LAST_BRANCH_POINTS = 3
# After so many tokens without a snapshot, a prompt gets one before its last sixteenth.
_LONG_STRETCH = 1024
_MIN_ANSWER_INTERVAL = 16


def prompt_points(sequence: Sequence) -> list[int]:
    """Where later requests are likely to leave its prompt, in order."""
    length = sequence.prompt_length
    branches = [point for point in sequence.branch_points if MIN_PREFIX <= point <= length]
    points = sorted({*branches[:1], *branches[-_LAST_BRANCH_POINTS:]})
    # A chat's last branch point serves as well, if only a generation prompt follows it.
    if not points or length - points[-1] > BLOCK_SIZE:
        points.append(length - RETOKENIZED)
    # For another question about a long document.
    question = length - length // 16
    if question - max((point for point in points if point <= question), default=0) >= _LONG_STRETCH:
        points = sorted([*points, question])
    return [point for point in points if point >= MIN_PREFIX]


def thinned(points: list[int], start: int) -> list[int]:
    """Those of the points after `start` that save enough over the one before. For the last, little is."""
    kept = []
    for point in sorted(points):
        is_last = point == max(points)
        if is_far_enough(start, point) or (is_last and point >= max(MIN_PREFIX, start + RETOKENIZED)):
            kept.append(point)
            start = point
    return kept


def is_served(position: int, points: list[int]) -> bool:
    """Whether one of the points is less than a block before it."""
    return any(0 <= position - point < BLOCK_SIZE for point in points)


def is_far_enough(previous: int, point: int) -> bool:
    return point >= MIN_PREFIX and point - previous > min(BLOCK_SIZE, max(RETOKENIZED, point // 32))


def is_due_in_answer(previous: int, point: int) -> bool:
    """Nobody knows where an answer will end, so a snapshot follows it, about a twentieth behind at most."""
    return point >= MIN_PREFIX and point - previous >= max(_MIN_ANSWER_INTERVAL, point // 20)
