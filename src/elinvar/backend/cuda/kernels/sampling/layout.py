"""Where the sampling kernels find a request, its scratch memory and its results. All are 32-bit words."""

import triton
import triton.language as tl

MASKED = tl.constexpr(-float("inf"))
GROUP = tl.constexpr(32)  # Tokens that share a maximum, and a word of a mask.
CHUNK = tl.constexpr(2048)  # Tokens that one program scans.
TILE = tl.constexpr(4096)  # Tokens that a program with a whole row takes at a time.

# A request. It starts with `SampleRequest`'s numbers, in their order.
ROW = tl.constexpr(0)
TOKEN = tl.constexpr(1)
TEMPERATURE = tl.constexpr(2)
TOP_K = tl.constexpr(3)
TOP_P = tl.constexpr(4)
MIN_P = tl.constexpr(5)
TYPICAL_P = tl.constexpr(6)
SEED = tl.constexpr(7)  # Two words.
POSITION = tl.constexpr(9)
TOP_LOGPROBS = tl.constexpr(10)
PROCESSED = tl.constexpr(11)
PENALTY = tl.constexpr(12)
TOP_START = tl.constexpr(13)  # How many top log-probabilities the requests before it ask for.
# Each of these is two words: where an array starts in the lists, and its length, which may be 0.
REPEATED = tl.constexpr(14)
BIASED = tl.constexpr(16)  # The biases follow the ids.
BANNED = tl.constexpr(18)  # A bit for each token, up to the last that is banned.
ALLOWED = tl.constexpr(20)
FIELDS = tl.constexpr(22)

# The results are `[COLUMNS, requests]`, and then pairs of an id and a log-probability.
TOKENS = tl.constexpr(0)
LOGPROBS = tl.constexpr(1)
RANKS = tl.constexpr(2)
TOP_COUNTS = tl.constexpr(3)
COLUMNS = tl.constexpr(4)

# A request's scratch has two parts with a word for each token, and these with a word for each group.
RAW_MAXIMA = tl.constexpr(0)
MAXIMA = tl.constexpr(1)  # Of the scores.
KEPT_GROUPS = tl.constexpr(2)
FINDINGS = tl.constexpr(3)  # What the scan found in each chunk.
SUMMARY = tl.constexpr(4)
PARTS = tl.constexpr(5)

# The summary.
PEAK = tl.constexpr(0)  # Of the edited logits.
REPORTED_PEAK = tl.constexpr(1)  # A log-probability is a value less this, less the normalizer.
NORMALIZER = tl.constexpr(2)
LENGTH = tl.constexpr(3)  # Of the list of candidates.


def scratch_words(vocabulary: int) -> int:
    """The size of one request's scratch."""
    groups = -(-vocabulary // TILE.value) * (TILE.value // GROUP.value)
    return int(groups * (2 * GROUP.value + PARTS.value))


@triton.jit
def own_scratch(scratch: tl.tensor, vocabulary: tl.tensor) -> tuple[tl.tensor, ...]:
    """The scores, the ids, the first of the small parts, and the size of each of those.

    The scores start as the edited logits. Later, they and the ids are a list of candidates in order of id.
    Both have room for whole tiles.
    """
    part_size = (vocabulary + TILE - 1) // TILE * (TILE // GROUP)
    scores = scratch + tl.program_id(0).to(tl.int64) * part_size * (2 * GROUP + PARTS)
    ids = (scores + part_size * GROUP).to(tl.pointer_type(tl.int32))
    return scores, ids, scores + part_size * (2 * GROUP), part_size


@triton.jit
def number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def reports_processed(request: tl.tensor) -> tl.tensor:
    """Whether the log-probabilities are those that the edits and filters leave."""
    wants_them = (tl.load(request + PROCESSED) != 0) & (tl.load(request + TOP_LOGPROBS) >= 0)
    return wants_them & (tl.load(request + TOKEN) < 0)


@triton.jit
def needs_filters(request: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """Whether `apply_filters` has work to do for a request that draws a token."""
    top_k = tl.load(request + TOP_K)
    by_count = (top_k > 0) & (top_k < vocabulary)
    by_mass = (number(request + TOP_P) < 1) | (number(request + TYPICAL_P) < 1)
    return by_count | by_mass | (number(request + MIN_P) > 0) | reports_processed(request)
