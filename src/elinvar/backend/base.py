"""What a back end provides.

Every implementation keeps one contract: a token's results depend on its own sequence alone, bit
for bit, and not on the batch, on how the sequence was cut into spans, or on its blocks' numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Quantization: TypeAlias = Literal["none", "int8", "int4"]
KvDtype: TypeAlias = Literal["f16", "int8"]
Activation: TypeAlias = Literal["none", "silu", "gelu"]
"""`gelu` is the tanh form."""
Floats: TypeAlias = NDArray[np.float32]
DeviceRows: TypeAlias = Any
"""Rows of float32 where the back end keeps them: a NumPy array or a tensor."""
Ids: TypeAlias = NDArray[np.int32]

BLOCK_SIZE: Final = 32
"""Positions in a block of the KV cache."""

NO_BLOCK: Final = -1
"""Stands in a block table for a block that has left the window."""

NOT_FINITE: Final = -1
ALL_MASKED: Final = -2


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A weight matrix in the layout that the back end's kernels read."""

    data: Any
    """On the CPU, bytes, which are also what a converted model stores."""
    format: str
    outputs: int
    inputs: int
    gated: bool = False
    """Holds `outputs` gates and the `outputs` values that they gate."""


@dataclass(frozen=True)
class CacheShape:
    """The layout of one cache group: like layers, which share a pool of blocks and a block table."""

    dtype: KvDtype
    layers: int
    """May be 0, in a pipeline stage that has none of the group's layers."""
    kv_heads: int
    head_dim: int


class Attention(NamedTuple):
    """One layer's attention."""

    group: int
    """Its cache group."""
    layer: int
    """Its slot within the group's pool."""
    heads: int
    scale: float
    window: int = 0
    """The most positions that a token sees, itself included; 0 for all."""
    cap: float = 0.0
    """If not 0, scores become `cap * tanh(score / cap)`."""
    query_weight: Floats | None = None
    key_weight: Floats | None = None
    """With these, each head is RMS-normalized before it is rotated."""
    epsilon: float = 0.0


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    position: int
    outputs: int
    """How many of the last tokens get a row of logits. Rows are numbered through the batch."""
    tables: list[list[int]]
    """A block table for each cache group, indexed by `position // BLOCK_SIZE`. It may be longer than the
    span needs. Entries before `first_visible_block` do not matter, and may be NO_BLOCK."""


def first_visible_block(position: int, window: int) -> int:
    """The index of the first block that a token at `position` attends to. A window of 0 is none."""
    return max(0, position + 1 - window) // BLOCK_SIZE if window else 0


class SampleRequest(NamedTuple):
    """How to choose or score one token. Edits and filters apply in the order of their steps:
    repetition penalty, biases, mask, temperature, top-k, top-p, min-p, typical-p."""

    row: int
    token: int = -1
    """A token to score instead of choosing one."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    position: int = 0
    top_logprobs: int = -1
    """How many of the likeliest tokens to report; -1 for no log-probabilities at all."""
    processed_logprobs: bool = False
    repetition_penalty: float = 1.0
    repeated: Ids | None = None
    biased: Ids | None = None
    biases: Floats | None = None
    """Added to the logits of `biased`, in order. Minus infinity forbids a token."""
    allowed: NDArray[np.uint8] | None = None
    """A bit for each token, the lowest first. Those at 0 are forbidden."""


SampleResult: TypeAlias = tuple[int, float, list[tuple[int, float]]]
"""A token (or NOT_FINITE, or ALL_MASKED), its log-probability, and the alternatives with theirs."""


def stored_format(part: NDArray[Any]) -> tuple[str, int]:
    """The format and the number of inputs of an array that `Backend.pack` is given."""
    if part.dtype.names:
        return part.dtype.names[0].lower(), 32 * part.shape[1]
    return {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[part.dtype.name], part.shape[1]


class Rows(Protocol):
    """Activations: a row of float32 for each token of the batch."""

    @property
    def width(self) -> int: ...


class Collective(Protocol):
    """One rank's link to the others of its model. Values only travel: no sum crosses a rank."""

    def all_gather(self, rows: DeviceRows, widths: Sequence[int]) -> DeviceRows:
        """Joins the columns of the stage's ranks, in their order."""

    def send(self, rows: DeviceRows) -> None:
        """To the next stage. It may return before they have arrived."""

    def receive(self, count: int, width: int) -> DeviceRows:
        """From the stage before."""


class Ops(Protocol):
    """The operations of a forward pass. None changes its arguments."""

    def embed(self, table: PackedMatrix, scale: float = 1.0, positions: PackedMatrix | None = None) -> Rows:
        """Each token's row of the table, times `scale`, plus its position's row."""

    def norm(
        self,
        x: Rows,
        weight: Floats,
        epsilon: float,
        bias: Floats | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """An RMS norm, or with a bias a layer norm; then `+ residual`."""

    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        bias: Floats | None = None,
        residual: Rows | None = None,
        activation: Activation = "none",
    ) -> Rows:
        """`x @ matrix.T + bias`, activated (if gated: the gates, times the values), `+ residual`."""

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`"""

    def route(self, logits: Rows, top_k: int, normalized: bool) -> Rows:
        """Each token's `top_k` best experts, ties going to the lower index, with their weights: the
        softmax over all experts, or if `normalized` over those."""

    def expert_linear(
        self, x: Rows, routes: Rows, matrices: Sequence[PackedMatrix], activation: Activation = "none"
    ) -> Rows:
        """A row for each of a token's experts. `x` has those rows already, or one for each token."""

    def mix_experts(self, results: Rows, routes: Rows, residual: Rows | None = None) -> Rows:
        """`residual`, plus each expert's weighted row in the order of their indices."""

    def rotary_angles(self, frequencies: Floats, scale: float) -> Rows:
        """Each position's cosines, then its sines, times `scale`."""

    def attention(self, qkv: Rows, angles: Rows | None, layer: Attention) -> Rows:
        """Rotates the first `angles.width` dimensions of queries and keys, stores keys and values, and
        attends to what is stored."""

    def output_rows(self, x: Rows) -> Rows:
        """The rows of the tokens that get logits."""

    def columns(self, x: Rows, start: int, stop: int) -> Rows: ...

    def all_gather(self, x: Rows, widths: Sequence[int], collective: Collective) -> Rows: ...

    def send(self, x: Rows, collective: Collective) -> Rows:
        """Returns `x`."""

    def receive(self, width: int, collective: Collective) -> Rows: ...


class Program(Protocol):
    """A forward pass with its KV cache."""

    def step(
        self, spans: Sequence[Span], draws: Sequence[SampleRequest]
    ) -> tuple[list[int], list[SampleResult]]:
        """Runs the spans and samples their logits, in one trip to the device or the cluster. Also
        returns the batch's indices of the tokens whose keys or values were not finite."""

    def copy_block(self, group: int, source: int, target: int) -> None: ...

    def sample(self, draws: Sequence[SampleRequest]) -> list[SampleResult]:
        """Reads the last run's logits, and leaves them as they are."""


class LocalProgram(Program, Protocol):
    def logits(self) -> Floats:
        """A copy of the last run's logits."""

    def set_logits(self, logits: Floats) -> None:
        """Replaces them, so that several runs can be sampled as one."""


class Backend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Names the arithmetic and its version. Equal names give equal bits."""

    @property
    def description(self) -> str:
        """The hardware in use, for people."""

    def free_bytes(self) -> int:
        """Memory that is still available for weights and the KV cache."""

    def block_bytes(self, shape: CacheShape) -> int: ...

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        quantization: Quantization,
        gated: bool = False,
        kept: Sequence[range] | None = None,
    ) -> PackedMatrix:
        """Stacks and packs `[outputs, inputs]` arrays of one float type. It holds on to none of them.

        Unless it quantizes, it also takes `[outputs, inputs / 32]` arrays of GGUF's blocks, whose
        type has one field, named Q8_0 or Q4_0, and keeps their values.

        With `kept`, only those rows of each part are packed, and give the bits that they would
        give in the whole matrix.
        """

    def place(self, matrix: PackedMatrix) -> PackedMatrix:
        """Takes a matrix that the CPU back end has packed."""

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[CacheShape], blocks: Sequence[int]
    ) -> LocalProgram:
        """`forward` returns the logits. Cache group `i` gets a pool of `blocks[i]` blocks of `shapes[i]`."""
