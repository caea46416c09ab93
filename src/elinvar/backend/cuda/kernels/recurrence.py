"""The gated delta rule and Mamba-2's selective scan, token by token. state.py has the layout of a block.

`prepare` does what needs no state, for all tokens at once. In `advance`, a program keeps a strip of one
head's matrix in registers through a span. Value dimensions do not meet, so strips are independent.

The stored matrix has seen only tokens that are sure. Drafts leave their updates in a log, of which the next
span applies those that were accepted. The strips of a head share its logged keys, and one may still be
reading them when another has finished, so a span writes the log that it did not read.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda import state
from elinvar.backend.cuda.kernels import spans as words
from elinvar.backend.cuda.kernels.math import inverse_rms, softplus, times_sigmoid
from elinvar.backend.cuda.kernels.primitives import INTERPRETED, wait_for_inputs

STRIP = tl.constexpr(state.STRIP)
RUN = tl.constexpr(state.RUN)

# A team of threads has two values of a strip, and each of its threads has four keys of every run.
_TEAM = tl.constexpr(state.RUN // 4)
_TEAMS = tl.constexpr(state.STRIP // 2)
_THREADS = tl.constexpr(_TEAM.value * _TEAMS.value)
WARPS = _THREADS.value // 32

_NORM_EPSILON = tl.constexpr(1e-6)

# A token takes about as long as a load from the L2 cache, and a third as long as one from memory. So its
# inputs are loaded one token ahead, and fetched into that cache so many ahead.
_PREFETCHED = tl.constexpr(8)

# A strip's header: the tokens that its matrix has seen, the drafts in its log, and which log that is.
_HEADER = tl.constexpr(state.HEADER)
_SEEN = tl.constexpr(0)
_LOGGED = tl.constexpr(1)
_TURN = tl.constexpr(2)


@triton.jit
def prepare(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    vectors: tl.tensor,
    factors: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    IS_DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    QUERY_START: tl.constexpr,
    KEY_START: tl.constexpr,
    GATE_START: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_HEAD_TILE: tl.constexpr,
) -> None:
    """Writes a row's `vectors`, `[KEY_HEADS][key, query][KEYS]`, and `factors`, `[HEADS][decay, gain]`."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    key_heads = tl.program_id(1) * KEY_HEAD_TILE + tl.arange(0, KEY_HEAD_TILE)[:, None]
    dims = tl.arange(0, KEYS)[None, :]
    inside = (key_heads < KEY_HEADS) & (dims < KEY_DIM)
    x += row * STRIDE + key_heads * KEY_DIM + dims
    keys = tl.load(x + KEY_START, inside, 0.0)
    queries = tl.load(x + QUERY_START, inside, 0.0)

    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    exists = heads < HEADS
    gates += row * GATE_STRIDE + GATE_START + heads
    steps = tl.load(gates + IS_DELTA * HEADS, exists, 0.0)
    steps = softplus(steps + tl.load(step_bias + heads, exists, 0.0))
    if IS_DELTA:
        gains = times_sigmoid(1.0, tl.load(gates, exists, 0.0))
        keys *= inverse_rms(tl.sum(keys * keys, 1), 1, _NORM_EPSILON)[:, None]
        queries *= (inverse_rms(tl.sum(queries * queries, 1), 1, _NORM_EPSILON) * KEY_DIM**-0.5)[:, None]
    else:
        steps = tl.where(steps < min_step, min_step, steps)
        steps = tl.where(steps > max_step, max_step, steps)
        gains = steps
    decays = tl.exp(steps * tl.load(rates + heads, exists, 0.0))

    vectors += (row * KEY_HEADS + key_heads) * 2 * KEYS + dims
    tl.store(vectors, keys, key_heads < KEY_HEADS)
    tl.store(vectors + KEYS, queries, key_heads < KEY_HEADS)
    tl.store(factors + (row * HEADS + heads) * 2, decays, exists)
    tl.store(factors + (row * HEADS + heads) * 2 + 1, gains, exists)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit
def _load_vector(pointers: tl.tensor) -> tl.tensor:
    """A key or a query, with a copy in each thread that needs it."""
    return tl.reshape(tl.load(pointers), (pointers.shape[0] // (_THREADS * 4), 1, _TEAMS, _TEAM, 2, 2))


@triton.jit
def _per_value(x: tl.tensor) -> tl.tensor:
    """Lines up what each thread has for its two values with the matrix."""
    return tl.reshape(x, (1, 2, _TEAMS, _TEAM, 1, 1))


@triton.jit
def _read(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """`matrix' vector`, with a copy in each thread of a team."""
    even, odd = tl.split(matrix)
    even_keys, odd_keys = tl.split(vector)
    products = tl.fma(odd, odd_keys, even * even_keys)
    sums = tl.sum(tl.sum(tl.sum(products, 4), 0), 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(sums, (2, _TEAMS, _TEAM)), (2 * _THREADS,))


@triton.jit
def advance(
    x: tl.tensor,
    vectors: tl.tensor,
    factors: tl.tensor,
    skip: tl.tensor,
    spans: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPS: tl.constexpr,
    MATRIX_AT: tl.constexpr,
    LOG_AT: tl.constexpr,
    UPDATE_WORDS: tl.constexpr,
    HEAD_WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    """Runs one strip of one head through one span. Without `skip`, it is the delta rule."""
    wait_for_inputs()
    head = tl.program_id(0) // STRIPS
    strip = tl.program_id(0) % STRIPS
    span = spans + tl.program_id(1) * words.WORDS
    first_row = tl.load(span + words.FIRST_ROW)
    count = tl.load(span + words.COUNT)
    position = tl.load(span + words.POSITION)
    drafts = tl.load(span + words.DRAFTS)
    checkpoints = tables + tl.load(span + words.CHECKPOINTS)
    checkpoint_count = tl.load(span + words.CHECKPOINT_COUNT)
    if count == 0:
        return
    table = tables + tl.load(table_starts + first_row)
    sure = count - drafts

    # Triton gives consecutive threads consecutive parts of a flat access. So each is flat, and repeats an
    # address for every thread that needs it. All tensors then agree, and none passes through shared memory.
    entries = MATRIX_AT + strip * STRIP * KEYS + tl.arange(0, STRIP * KEYS)
    slots = tl.arange(0, _TEAMS * KEYS)
    keys = slots // (_TEAMS * RUN) * RUN + slots % RUN
    values = strip * STRIP + tl.arange(0, 2 * _THREADS) // _TEAM
    inside = values < VALUE_DIM
    leads = tl.arange(0, 2 * _THREADS) % _TEAM == 0
    changes = KEYS + values  # Within a row of the log.
    decay_at = KEYS + STRIPS * STRIP

    VECTOR_STRIDE: tl.constexpr = KEY_HEADS * 2 * KEYS
    row = first_row.to(tl.int64)
    x += row * STRIDE + VALUE_START + head * VALUE_DIM
    out += row * OUT_STRIDE + head * VALUE_DIM
    vectors += row * VECTOR_STRIDE + head // (HEADS // KEY_HEADS) * 2 * KEYS
    factors += (row * HEADS + head) * 2
    faults += row
    states += head * HEAD_WORDS
    if skip is not None:
        own_skip = tl.load(skip + head)

    resumes = position > 0
    source = states + tl.load(table, resumes, 0).to(tl.int64) * BLOCK_WORDS
    header = source.to(tl.pointer_type(tl.int32)) + strip * _HEADER
    accepted = position - tl.load(header + _SEEN, resumes, 0)
    logged = tl.load(header + _LOGGED, resumes, 0)
    turn = tl.load(header + _TURN, resumes, 0) & 1
    matrix = tl.load(source + entries, position + tl.zeros(entries.shape, tl.int32) > 0, 0.0)
    matrix = tl.reshape(matrix, (KEYS // RUN, 2, _TEAMS, _TEAM, 2, 2))
    is_misplaced = (accepted < 0) | (accepted > tl.minimum(logged, MAX_DRAFTS))
    matrix = tl.where(is_misplaced, float("nan"), matrix)
    if MAX_DRAFTS > 0:
        for draft in range(tl.where(is_misplaced, 0, accepted)):
            update = source + LOG_AT + (turn * MAX_DRAFTS + draft) * UPDATE_WORDS
            addend = _load_vector(update + keys) * _per_value(tl.load(update + changes))
            matrix = tl.fma(matrix, tl.load(update + decay_at), addend)
    turn = 1 - turn
    target = states + tl.load(table + 1 + checkpoint_count).to(tl.int64) * BLOCK_WORDS
    log = target + LOG_AT + turn * MAX_DRAFTS * UPDATE_WORDS
    tl.debug_barrier()  # The target may be the source, whose header every thread reads.

    next_key = _load_vector(vectors + keys)
    next_query = _load_vector(vectors + KEYS + keys)
    next_value = tl.load(x + values, inside, 0.0)
    next_decay = tl.load(factors)
    next_gain = tl.load(factors + 1)

    # The span is cut at its checkpoints and before its drafts. All pieces run the same instructions.
    done = tl.zeros((), tl.int32)
    for piece in range(checkpoint_count + 1 + (drafts > 0).to(tl.int32)):
        is_draft = piece > checkpoint_count
        end = position + tl.where(is_draft, count, sure)
        end = tl.load(checkpoints + piece, piece < checkpoint_count, end)
        for token in range(done, end - position):
            key, query, value, decay, gain = next_key, next_query, next_value, next_decay, next_gain
            ahead = tl.minimum(token + 1, count - 1).to(tl.int64)
            next_key = _load_vector(vectors + ahead * VECTOR_STRIDE + keys)
            next_query = _load_vector(vectors + ahead * VECTOR_STRIDE + KEYS + keys)
            next_value = tl.load(x + ahead * STRIDE + values, inside, 0.0)
            next_decay = tl.load(factors + ahead * (HEADS * 2))
            next_gain = tl.load(factors + ahead * (HEADS * 2) + 1)
            if not INTERPRETED:
                ahead = tl.minimum(token + _PREFETCHED, count - 1).to(tl.int64)
                _prefetch(vectors + ahead * VECTOR_STRIDE + tl.arange(0, 2 * KEYS // 8) * 8)
                _prefetch(x + ahead * STRIDE + tl.minimum(strip * STRIP + tl.arange(0, STRIP), VALUE_DIM - 1))
                _prefetch(factors + ahead * (HEADS * 2))

            innovation = tl.fma(_read(matrix, key), -decay, value) if skip is None else value
            change = innovation * gain
            matrix = tl.fma(matrix, decay, key * _per_value(change))
            result = _read(matrix, query)
            if skip is not None:
                result = tl.fma(value, own_skip, result)
            tl.store(out + tl.cast(token, tl.int64) * OUT_STRIDE + values, result, inside & leads)
            tl.store(faults + token + 0 * values, 1, result * 0.0 != 0.0)
            if MAX_DRAFTS > 0:
                tl.store(
                    log + (token - sure) * UPDATE_WORDS + changes, change, tl.where(is_draft, leads, False)
                )
        done = end - position
        if piece <= checkpoint_count:
            block = states + tl.load(table + 1 + piece).to(tl.int64) * BLOCK_WORDS
            tl.store(block + entries, tl.reshape(matrix, entries.shape))
            header = block.to(tl.pointer_type(tl.int32)) + strip * _HEADER
            tl.store(header + _SEEN, end)
            tl.store(header + _LOGGED, tl.where(piece == checkpoint_count, drafts, 0))
            tl.store(header + _TURN, turn)

    if MAX_DRAFTS > 0:
        # The strips share out the copying of the drafts' keys and decays.
        dims = tl.arange(0, KEYS)
        for draft in range(strip, drafts, STRIPS):
            drafted = (sure + draft).to(tl.int64)
            update = log + draft * UPDATE_WORDS
            tl.store(update + dims, tl.load(vectors + drafted * VECTOR_STRIDE + dims))
            tl.store(update + decay_at, tl.load(factors + drafted * (HEADS * 2)))
