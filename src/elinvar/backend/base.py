"""What a back end provides. The rest of Elinvar imports the interface's types from here.

Every implementation keeps one contract: a token's results depend on its own sequence alone, bit
for bit, and not on the batch, on how the sequence was cut into spans, or on its blocks' numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.graph import Rows
from elinvar.backend.ops import Ops
from elinvar.backend.ops.attention import Attention
from elinvar.backend.ops.exchanges import Collective, DeviceRows
from elinvar.backend.ops.linear import Activation
from elinvar.backend.sampling import ALL_MASKED, NOT_FINITE, Ids, SampleRequest, SampleResult
from elinvar.backend.spans import (
    BASE,
    BLOCK_SIZE,
    NO_BLOCK,
    AheadSpans,
    AttentionDtype,
    CacheShape,
    CacheSlot,
    GroupShape,
    KvDtype,
    Span,
    StateShape,
    Variant,
    first_visible_block,
)
from elinvar.backend.weights import PANEL, Floats, PackedMatrix, Quantization, Widen

__all__ = [
    "ALL_MASKED",
    "BASE",
    "BLOCK_SIZE",
    "NOT_FINITE",
    "NO_BLOCK",
    "PANEL",
    "Accelerator",
    "Activation",
    "AheadSpans",
    "AsyncProgram",
    "Attention",
    "AttentionDtype",
    "Backend",
    "CacheShape",
    "CacheSlot",
    "Capacity",
    "Collective",
    "DeviceRows",
    "Floats",
    "GroupShape",
    "Ids",
    "KvDtype",
    "LocalProgram",
    "Ops",
    "PackedMatrix",
    "Program",
    "Quantization",
    "Rows",
    "SampleRequest",
    "SampleResult",
    "Span",
    "StateShape",
    "Variant",
    "first_visible_block",
]


class Program(Protocol):
    """A forward pass with its KV cache."""

    def step(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest]
    ) -> tuple[list[int], list[SampleResult]]:
        """Runs the spans and samples their logits, in one trip to the device or the cluster. Also
        returns the batch's indices of the tokens whose keys, values or state were not finite."""

    def copy_block(self, group: int, source: int, target: int) -> None:
        """Copies one block of a cache group's pool over another."""

    def read_block(self, group: int, block: int) -> NDArray[np.uint8]:
        """A copy of a block's bytes, which mean the same to any program with the same model and shapes."""

    def write_block(self, group: int, block: int, data: NDArray[np.uint8]) -> None: ...

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        """Samples the last run's logits, and leaves them as they are."""


class LocalProgram(Program, Protocol):
    """A program in this process."""

    def logits(self) -> Floats:
        """A copy of the last run's logits, `[output rows, vocabulary]`."""

    def set_logits(self, logits: Floats) -> None:
        """Replaces them, so that several runs can be sampled as one."""


class Capacity(NamedTuple):
    """The most that one step asks of a program."""

    rows: int
    outputs: int
    spans: int
    context: int
    samples: bool = True
    """Whether its outputs are logits."""


@runtime_checkable
class AsyncProgram(LocalProgram, Protocol):
    """A program whose device works while its caller goes on. Calls take effect in their order."""

    def warm_up(self, capacity: Capacity) -> None:
        """Compiles and captures all that any step will need. No block changes."""

    def launch(self, spans: Sequence[Span]) -> None:
        """The first half of `step`. It does not wait for the device."""

    def collect(
        self, requests: Sequence[SampleRequest], ahead: AheadSpans | None = None
    ) -> tuple[list[int], list[SampleResult]]:
        """The second half, for the last spans that were launched.

        Before it waits, it launches `ahead`, whose logits replace those that it has sampled.
        """

    def collect_again(self, ahead: AheadSpans | None) -> tuple[list[int], list[SampleResult]]:
        """`collect`, with each of its last requests one position later."""


class Backend(Protocol):
    """A device that holds weights and runs programs."""

    @property
    def arithmetic(self) -> str:
        """Names the arithmetic and its version. Equal names give equal bits."""

    @property
    def description(self) -> str:
        """The hardware in use, for people."""

    def free_bytes(self) -> int:
        """Memory that is still available for weights and the KV cache."""

    def block_bytes(self, shape: GroupShape) -> int:
        """The size of one block of a cache group."""

    def pack(
        self,
        parts: Sequence[NDArray[Any]],
        quantization: Quantization,
        gated: bool = False,
        kept: Sequence[range] | None = None,
        widen: Widen | None = None,
    ) -> PackedMatrix:
        """Stacks and packs `[outputs, inputs]` arrays of one float type. It holds on to none of them.

        Unless it quantizes, it also takes `[outputs, blocks]` arrays of quantized blocks, and keeps their
        values. Their dtype has one field, which is named after their type.

        With `kept`, only those rows of each part are packed, and give the bits that they would
        give in the whole matrix.

        With `widen`, the parts may be of any type, and its floats are packed. A table that becomes int8
        is widened a few rows at a time.
        """

    def place(self, matrix: PackedMatrix) -> PackedMatrix:
        """Takes a matrix that the CPU back end has packed."""

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> LocalProgram:
        """Records `forward`, which is called once and returns the logits. Cache group `i` gets a pool of
        `blocks[i]` blocks of `shapes[i]`. Raises ValueError for an operation that it cannot run."""


@runtime_checkable
class Accelerator(Backend, Protocol):
    """A back end with memory of its own, which is taken as soon as a program is compiled."""

    def room_for_caches(
        self,
        forward: Callable[[Ops], Rows],
        shapes: Sequence[GroupShape],
        capacity: Capacity,
        demanded: float,
    ) -> int:
        """The memory that the model's largest step leaves. It raises as `compile` does.

        That is less some headroom for other programs, as far as the `demanded` bytes leave any.
        """

    def compile(
        self, forward: Callable[[Ops], Rows], shapes: Sequence[GroupShape], blocks: Sequence[int]
    ) -> AsyncProgram: ...
