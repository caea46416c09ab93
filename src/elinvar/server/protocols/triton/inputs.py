"""Input tensors, and the engine's requests that their rows stand for."""

import itertools
from collections.abc import Mapping
from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import ANY_OBJECT, format_named
from elinvar.server.protocols.triton.codec import DTYPES, Tensor, datatype_of
from elinvar.server.protocols.triton.models import UNSUPPORTED, Model, Spec

_MAX_BIAS = 100
_GUIDES = {"json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "grammar"}


class Inputs:
    """A request's checked tensors, by meaning. Each has a row for every prompt, or one row for all."""

    def __init__(self, model: Model, tensors: Mapping[str, Tensor]) -> None:
        self.model = model
        self._tensors: dict[str, Tensor] = {}
        self._wire_names = {"n": "num_return_sequences", "stop": "stop_words", "stop_token_ids": "end_id"}
        for name, tensor in tensors.items():
            if name in UNSUPPORTED and any(value != UNSUPPORTED[name] for value in tensor.flat):
                raise RequestError(name, "is not supported")
            if spec := model.inputs.get(name):
                self._tensors[spec.meaning or name] = _checked_batch(name, spec, tensor)
                if spec.meaning:
                    self._wire_names[spec.meaning] = name
        self.rows = len(self._tensors.get("text_input" if model.takes_text else "input_ids", [0]))
        for name, tensor in self._tensors.items():
            if not len(tensor) or len(tensor) not in (1, self.rows):
                raise RequestError(
                    self._wire_names.get(name, name),
                    f"has {len(tensor)} rows, where the request has {self.rows or 'none'}",
                )

    def row(self, name: str, row: int) -> list[Any]:
        tensor = self._tensors.get(name)
        return [] if tensor is None else list(tensor[row % len(tensor)].tolist())

    def value(self, name: str, row: int = 0, default: Any = None) -> Any:
        return (self.row(name, row) or [default])[0]

    def to_requests(self, served: ServedModel, logprobs: bool) -> list[Request]:
        for name, spec in self.model.inputs.items():
            if spec.required and (spec.meaning or name) not in self._tensors:
                raise RequestError(name, "is required")
        served.check_batch("text_input" if self.model.takes_text else "input_ids", self.rows, self.rows)
        with renamed_fields(self._wire_names), format_named("guided_decoding_guide"):
            return [self._request(served, row, logprobs) for row in range(self.rows)]

    def _request(self, served: ServedModel, row: int, logprobs: bool) -> Request:
        def value(name: str, default: Any = None) -> Any:
            return self.value(name, row, default)

        beams = value("beam_width", 1)
        end_id = value("end_id")
        is_sampled = beams == 1 and bool(value("top_k") or value("top_p"))
        params = served.input_processor.params(
            max_tokens=value("max_tokens"),
            min_tokens=min(value("min_tokens", 0), max(0, value("max_tokens"))),
            n=value("num_return_sequences", beams),
            beam_width=beams,
            length_penalty=value("length_penalty", 0.0),
            seed=value("seed"),
            temperature=value("temperature", 1.0) if is_sampled or beams > 1 else 0.0,
            top_k=value("top_k", 0) if is_sampled else 0,
            top_p=(value("top_p") or 1.0) if is_sampled else 1.0,
            repetition_penalty=value("repetition_penalty"),
            presence_penalty=value("presence_penalty"),
            frequency_penalty=value("frequency_penalty"),
            logit_bias=self._biases(served, row),
            stop=[word for word in self.row("stop_words", row) if word],
            bad_words=[word for word in self.row("bad_words", row) if word],
            include_stop_str_in_output=True,
            # A given end_id replaces the model's own end tokens, and tensorrt_llm has none by default.
            ignore_eos=end_id is not None or not self.model.takes_text,
            stop_token_ids=[] if end_id in (None, -1) else [end_id],
            logprobs=0 if logprobs else None,
            allow_empty=value("allow_empty"),
            cache_salt=value("cache_salt") or None,
            **_guide(value("guided_decoding_guide_type", ""), value("guided_decoding_guide", "")),
        )
        if self.model.takes_text:
            return served.input_processor.completion(
                value("text_input"), params, "text_input", counting="text"
            )
        ids = self.row("input_ids", row)
        length = checks.integer("input_lengths", value("input_lengths", len(ids)), 0, len(ids))
        return served.input_processor.completion(
            ids[:length],
            params,
            "input_ids",
            counting="text",
            stop_sequences=self._word_list(served, "stop_words_list", row),
            bad_sequences=self._word_list(served, "bad_words_list", row),
        )

    def _biases(self, served: ServedModel, row: int) -> dict[int, float]:
        """The row's logit biases. Beyond 100 either way one decides everything, so they are capped there."""
        dense = self.row("embedding_bias", row)
        vocab_size = served.info.vocab_size
        if len(dense) not in (0, vocab_size):
            raise RequestError("embedding_bias", f"must have {vocab_size} values, not {len(dense)}")
        biases = {token: bias for token, bias in enumerate(dense) if bias}
        words = self.row("embedding_bias_words", row)
        weights = self.row("embedding_bias_weights", row)
        if len(words) != len(weights):
            raise RequestError(
                "embedding_bias_weights", f"must have a value for each of the {len(words)} words"
            )
        for word, weight in zip(words, weights, strict=True):
            if not word:
                continue
            for token in served.input_processor.encode(
                word, "embedding_bias_words", add_special_tokens=False
            ):
                biases[token] = biases.get(token, 0.0) + weight
        self._wire_names["logit_bias"] = "embedding_bias" if dense else "embedding_bias_weights"
        return {token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in biases.items()}

    def _word_list(self, served: ServedModel, name: str, row: int) -> list[list[int]]:
        """Each word's ids. The row is [2, length]: all the ids, then each word's end, padded with -1."""
        ids, offsets = self.row(name, row) or ([], [])
        ends = [0, *(end for end in offsets if end != -1)]
        if ends != sorted(ends) or ends[-1] > len(ids):
            raise RequestError(name, "has offsets that do not rise, or that pass the end of its ids")
        words = [
            served.input_processor.encode(ids[start:end], name)
            for start, end in itertools.pairwise(ends)
            if start < end
        ]
        served.input_processor.check_stops(name, words)
        return words


def _checked_batch(name: str, spec: Spec, tensor: Tensor) -> Tensor:
    """The tensor as [rows, *spec.dims]. A client may leave out the first axis."""
    # Releases differ in the width and sign of their integers.
    if tensor.dtype.kind.replace("u", "i") != DTYPES[spec.datatype].kind.replace("u", "i"):
        raise RequestError(name, f"must be {spec.datatype}, not {datatype_of(tensor)}")
    batched = tensor[None] if tensor.ndim == len(spec.dims) else tensor
    sizes = batched.shape[1:]
    if batched.ndim != len(spec.dims) + 1 or any(
        wanted not in (-1, size) for wanted, size in zip(spec.dims, sizes, strict=True)
    ):
        raise RequestError(name, f"must have the shape {[-1, *spec.dims]}, not {list(tensor.shape)}")
    return batched


def _guide(kind: str, guide: str) -> dict[str, Any]:
    """The sampling settings for guided decoding."""
    if kind in _GUIDES:
        return {_GUIDES[kind]: guide}
    if kind != "json" and (kind or guide):
        raise RequestError("guided_decoding_guide_type", f"must be json, {', '.join(_GUIDES)}")
    return {"json_schema": ANY_OBJECT} if kind else {}
