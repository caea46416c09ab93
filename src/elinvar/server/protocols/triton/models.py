"""The three models' inputs and outputs, and how they describe themselves."""

from collections.abc import Iterable
from dataclasses import dataclass

from elinvar.server.errors import ApiError
from elinvar.server.serializing import Json
from elinvar.version import VERSION

SERVER_METADATA = {
    "name": "elinvar",
    "version": VERSION,
    "extensions": ["binary_tensor_data", "generate", "model_configuration", "model_repository"],
}


@dataclass(frozen=True)
class Spec:
    """A tensor's type, and its shape after the batch axis."""

    datatype: str
    dims: tuple[int, ...] = (1,)
    meaning: str | None = None
    """For an input with an old or a model's own name: the name that it stands for."""
    required: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    takes_text: bool
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]

    def metadata(self) -> Json:
        def described(specs: dict[str, Spec]) -> list[Json]:
            return [
                {"name": name, "datatype": spec.datatype, "shape": [-1, *spec.dims]}
                for name, spec in specs.items()
            ]

        tensors = {"inputs": described(self.inputs), "outputs": described(self.outputs)}
        return {"name": self.name, "versions": ["1"], "platform": "elinvar"} | tensors

    def config(self, max_batch_size: int) -> Json:
        def described(name: str, spec: Spec) -> Json:
            return {
                "name": name,
                "data_type": f"TYPE_{spec.datatype.replace('BYTES', 'STRING')}",
                "dims": list(spec.dims),
            }

        return {
            "name": self.name,
            "platform": "elinvar",
            "backend": "elinvar",
            "max_batch_size": max_batch_size,
            "input": [
                described(name, spec) | {"optional": not spec.required} for name, spec in self.inputs.items()
            ],
            "output": [described(name, spec) for name, spec in self.outputs.items()],
            "model_transaction_policy": {"decoupled": True},
        }


_INT = Spec("INT32")
_FLOAT = Spec("FP32")
_FLAG = Spec("BOOL")
_COMMON_INPUTS = {
    **dict.fromkeys(["beam_width", "num_return_sequences", "min_tokens", "end_id", "pad_id"], _INT),
    **dict.fromkeys(["temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"], _FLOAT),
    **dict.fromkeys(["return_log_probs", "return_num_input_tokens", "return_num_output_tokens"], _FLAG),
    **dict.fromkeys(["exclude_input_in_output", "allow_empty", "stop"], _FLAG),
    "seed": Spec("UINT64"),
    "random_seed": Spec("UINT64", meaning="seed"),
    "min_length": Spec("INT32", meaning="min_tokens"),
    **dict.fromkeys(["guided_decoding_guide_type", "guided_decoding_guide"], Spec("BYTES")),
    "cache_salt": Spec("BYTES"),
}
_TEXT_INPUTS = {
    "text_input": Spec("BYTES", required=True),
    "max_tokens": Spec("INT32", required=True),
    "stream": _FLAG,
    "top_k": _INT,
    "top_p": _FLOAT,
    "length_penalty": _FLOAT,
    **dict.fromkeys(["stop_words", "bad_words", "embedding_bias_words"], Spec("BYTES", (-1,))),
    "embedding_bias_weights": Spec("FP32", (-1,)),
}
_ID_INPUTS = {
    "input_ids": Spec("INT32", (-1,), required=True),
    "input_lengths": _INT,
    "request_output_len": Spec("INT32", meaning="max_tokens", required=True),
    "streaming": Spec("BOOL", meaning="stream"),
    "runtime_top_k": Spec("INT32", meaning="top_k"),
    "runtime_top_p": Spec("FP32", meaning="top_p"),
    "len_penalty": Spec("FP32", meaning="length_penalty"),
    **dict.fromkeys(["stop_words_list", "bad_words_list"], Spec("INT32", (2, -1))),
    "embedding_bias": Spec("FP32", (-1,)),
}
_COMMON_OUTPUTS = {
    "cum_log_probs": Spec("FP32", (-1,)),
    "output_log_probs": Spec("FP32", (-1, -1)),
    **dict.fromkeys(["batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"], _INT),
    "finish_reason": Spec("BYTES", (-1,)),
    "seed": Spec("UINT64"),
}
_TEXT_OUTPUTS = {"text_output": Spec("BYTES", (-1,))}
_ID_OUTPUTS = {"output_ids": Spec("INT32", (-1, -1)), "sequence_length": Spec("INT32", (-1,))}

_TEXT_TENSORS = (_TEXT_INPUTS | _COMMON_INPUTS, _TEXT_OUTPUTS | _COMMON_OUTPUTS)
_ID_TENSORS = (_ID_INPUTS | _COMMON_INPUTS, _ID_OUTPUTS | _COMMON_OUTPUTS)

MODELS = {
    "ensemble": Model("ensemble", True, *_TEXT_TENSORS),
    "tensorrt_llm_bls": Model("tensorrt_llm_bls", True, *_TEXT_TENSORS),
    "tensorrt_llm": Model("tensorrt_llm", False, *_ID_TENSORS),
}

UNSUPPORTED = {
    **dict.fromkeys(["return_context_logits", "return_generation_logits", "beam_search_diversity_rate"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "prompt_vocab_size", "early_stopping"], 0),
    "runtime_top_p_decay": 1,
    **dict.fromkeys(["lora_task_id", "lora_weights", "lora_config", "prompt_embedding_table"], None),
    **dict.fromkeys(
        ["decoder_text_input", "decoder_input_ids", "encoder_input_features", "image_input"], None
    ),
    **dict.fromkeys(["image_bytes_input", "image_url_input", "video_bytes_input"], None),
}
"""Inputs that would change the answer, each with the value at which it would not."""


def model_named(name: str) -> Model:
    """One of the three, or a served model under the name by which it was asked for."""
    return MODELS.get(name) or Model(name, True, *_TEXT_TENSORS)


def unknown_model(name: str, known: Iterable[str]) -> ApiError:
    return ApiError(404, f"Request for unknown model: {name[:100]!r} is not one of {', '.join(known)}")


def check_version(name: str, version: str) -> None:
    if version not in ("", "1"):
        raise ApiError(404, f"Request for unknown model: {name!r} has only version 1")
