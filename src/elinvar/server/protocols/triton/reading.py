"""In the sandbox: turns input tensors, from either transport, into what an inference needs."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from elinvar.errors import RequestError
from elinvar.request.request import Request
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.triton.codec import Tensor
from elinvar.server.protocols.triton.inputs import Inputs
from elinvar.server.protocols.triton.models import Model

# Each of a stream's responses repeats it.
MAX_ID_CHARS = 1024
# A response is whole in memory: as tensors, as their bytes, and as the transport's message.
_COPIES_OF_RESPONSE = 4
_BYTES_PER_ID = 4
# By default, these outputs come only if the input beside them is set.
_SWITCHES = {
    **dict.fromkeys(["cum_log_probs", "output_log_probs"], "return_log_probs"),
    **{name: f"return_{name}" for name in ("num_input_tokens", "num_output_tokens")},
}


@dataclass(frozen=True)
class Row:
    request: Request
    stream: bool
    echo: str | None
    """The prompt's text, or "" for token ids, if a whole response begins with the prompt."""


@dataclass(frozen=True)
class Prepared:
    id: str
    model_name: str
    rows: list[Row] = field(default_factory=list)
    wanted: list[str] = field(default_factory=list)
    pad_id: int = 0

    @property
    def is_stop(self) -> bool:
        """It only stops the requests that have its id."""
        return not self.rows


def read_tensors(
    served: ServedModel, model: Model, request_id: str, tensors: Mapping[str, Tensor], wanted: Sequence[str]
) -> Prepared:
    """`wanted` names the outputs, or is empty for the default."""
    if len(request_id) > MAX_ID_CHARS:
        raise RequestError("id", f"must have at most {MAX_ID_CHARS} characters")
    inputs = Inputs(model, tensors)
    for name in wanted:
        if name not in model.outputs:
            field_name = name[:100] or "an empty name"
            raise RequestError(field_name, f"is not an output of {model.name}: {', '.join(model.outputs)}")
    if inputs.value("stop"):
        return Prepared(request_id, model.name)
    outputs = list(dict.fromkeys(wanted)) or [
        name for name in model.outputs if name not in _SWITCHES or inputs.value(_SWITCHES[name])
    ]
    requests = inputs.to_requests(served, logprobs=any(name.endswith("log_probs") for name in outputs))
    rows = [_row(inputs, index, request) for index, request in enumerate(requests)]
    served.spend(_COPIES_OF_RESPONSE * _echoed_bytes(model, rows))
    pad_id = inputs.value("pad_id", default=0)
    return Prepared(request_id, model.name, rows, outputs, pad_id if 0 <= pad_id < 2**31 else 0)


def _row(inputs: Inputs, index: int, request: Request) -> Row:
    echo = None if inputs.value("exclude_input_in_output", index) else inputs.value("text_input", index, "")
    return Row(request, bool(inputs.value("stream", index)), echo)


def _echoed_bytes(model: Model, rows: list[Row]) -> int:
    """What the prompts take in a response that has every sequence. Token ids are padded to the longest."""
    if model.takes_text:
        return sum(row.request.params.n * sys.getsizeof(row.echo) for row in rows)
    longest = max((len(row.request.prompt) for row in rows if row.echo is not None), default=0)
    return _BYTES_PER_ID * longest * sum(row.request.params.n for row in rows)
