"""A response's output tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from elinvar.frontend.answers import Part
from elinvar.server.protocols.triton.codec import DTYPES, Tensor
from elinvar.server.protocols.triton.models import model_named
from elinvar.server.protocols.triton.reading import Prepared

Outputs: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Entry:
    """What one response says of one sequence: of its one sample, or of all its beams."""

    row: int
    index: int
    beams: list[Part]
    total_logprobs: list[float]
    generated: int
    prompt_length: int
    echoed_ids: tuple[int, ...] = ()
    echoed_text: str = ""


def _output_ids(entry: Entry) -> list[Tensor]:
    echoed = np.array(entry.echoed_ids, np.int32)
    return [np.concatenate([echoed, np.array(beam.token_ids, np.int32)]) for beam in entry.beams]


def _output_log_probs(entry: Entry) -> list[Tensor]:
    return [np.fromiter((score.logprob for score in beam.logprobs or ()), np.float32) for beam in entry.beams]


_VALUES: dict[str, Callable[[Entry], list[Any]]] = {
    "text_output": lambda entry: [entry.echoed_text + beam.text for beam in entry.beams],
    "output_ids": _output_ids,
    "sequence_length": lambda entry: [len(entry.echoed_ids) + len(beam.token_ids) for beam in entry.beams],
    "cum_log_probs": lambda entry: entry.total_logprobs,
    "output_log_probs": _output_log_probs,
    "batch_index": lambda entry: [entry.row],
    "sequence_index": lambda entry: [entry.index],
    "num_input_tokens": lambda entry: [entry.prompt_length],
    "num_output_tokens": lambda entry: [entry.generated],
    "finish_reason": lambda entry: [beam.finish_reason or "" for beam in entry.beams],
    "seed": lambda entry: [entry.beams[0].seed % 2**64],
}


def output_tensors(prepared: Prepared, entries: list[Entry]) -> Outputs:
    """The wanted outputs, with the entries along the first axis."""
    outputs = {}
    for name in prepared.wanted:
        spec = model_named(prepared.model_name).outputs[name]
        dtype = DTYPES[spec.datatype]
        column = list(map(_VALUES[name], entries))
        if dtype.kind == "O":  # Texts have no batch axis.
            outputs[name] = np.array([text for texts in column for text in texts], dtype)
        else:
            filler = prepared.pad_id if name == "output_ids" else 0
            outputs[name] = _padded(column, len(spec.dims), filler, dtype)
    return outputs


def _padded(parts: list[list[Any]], depth: int, filler: int, dtype: np.dtype[Any]) -> Tensor:
    """Stacks lists of values, or lists of such lists, whose lengths may differ."""
    longest = [max(len(line) for part in parts for line in part)] if depth == 2 else []
    # [parts, beams], or at depth 2 [parts, beams, tokens]
    stacked = np.full((len(parts), max(map(len, parts)), *longest), filler, dtype)
    for target, part in zip(stacked, parts, strict=True):
        if depth == 1:
            target[: len(part)] = part
        else:
            for line, values in zip(target, part, strict=False):
                line[: len(values)] = values
    return stacked
