"""Translates GGUF's metadata into a folder's small files."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from elinvar.checkpoint import tokenizer_builders
from elinvar.checkpoint.gguf.layout import damaged
from elinvar.errors import SetupError

# Mistral and Mixtral are stored as "llama".
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# Converters record only one end token, though chat models have several.
_END_PIECES = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>")
# The work of building a decoder grows with these, before any tensor can show them to be wrong.
_MAX_SIZES = {"block_count": 1 << 12, "attention.key_length": 1 << 13, "expert_count": 1 << 14}
_REQUIRED_SIZES = ("embedding_length", "block_count", "attention.head_count")
_TOKENIZER_TYPES = {"tokens": str, "merges": str, "token_type": int, "scores": float}
"""The type of each array's items."""


def check_architecture(path: Path | str, architecture: object, kind: object = "model") -> None:
    """Refuses a file by its general.architecture and general.type."""
    if str(architecture) not in _MODEL_TYPES or kind != "model":
        raise SetupError(
            f"{path} holds a {str(architecture)[:40]!r} {' '.join(str(kind)[:40].split())}, and GGUF is read "
            "only for Llama, Mistral and Qwen models; use the model's safetensors"
        )


def model_config(
    path: Path, values: Mapping[str, Any], tensors: Collection[str], rope_factors: list[float] | None
) -> dict[str, Any]:
    """The config.json that a file's metadata stands for.

    `rope_factors` divide the rotary frequencies, which is how GGUF stores Llama 3's scaling.
    """
    architecture = str(values.get("general.architecture"))
    check_architecture(path, architecture, values.get("general.type", "model"))
    own = within(values, architecture)
    _check_sizes(path, architecture, own)
    _check_arrays(path, within(values, "tokenizer.ggml"))
    config: dict[str, Any] = {name: own.get(key) for key, name in _SETTINGS.items()}
    config["head_dim"] = _head_dim(own)
    model_type = _MODEL_TYPES[architecture]
    if model_type == "llama" and config["num_experts"]:
        model_type = "mixtral"
    elif model_type == "llama" and config["sliding_window"]:
        model_type = "mistral"
    return config | {
        "model_type": model_type,
        "vocab_size": own.get("vocab_size", len(values.get("tokenizer.ggml.tokens", ()))),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "norm_topk_prob": True,
        "partial_rotary_factor": own.get("rope.dimension_count", config["head_dim"]) / config["head_dim"],
        "rope_scaling": _rotary_scaling(own, rope_factors),
        "eos_token_id": _eos_token_ids(values),
    }


def _head_dim(own: Mapping[str, Any]) -> int:
    return int(own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"])


def _check_sizes(path: Path, architecture: str, own: Mapping[str, Any]) -> None:
    """Checks the sizes that are computed with here. The family checks all of config.json later."""
    for key in _REQUIRED_SIZES:
        if not own.get(key):
            raise damaged(path, f"{architecture}.{key} is missing")
    for key in (*_REQUIRED_SIZES, *_MAX_SIZES, "rope.dimension_count"):
        if key in own and (type(own[key]) is not int or own[key] < 0):
            raise damaged(path, f"{architecture}.{key} is not a size")
    sizes = {**own, "attention.key_length": _head_dim(own)}
    for key, most in _MAX_SIZES.items():
        if sizes.get(key, 0) > most:
            raise damaged(path, f"{architecture}.{key} is {sizes[key]:,}, which is over {most:,}")
    if not _head_dim(own):
        raise damaged(path, f"{architecture}.attention.head_count is over its embedding_length")


def _check_arrays(path: Path, own: Mapping[str, Any]) -> None:
    for key, item_type in _TOKENIZER_TYPES.items():
        items = own.get(key, [])
        if not isinstance(items, list) or not all(type(item) is item_type for item in items):
            raise damaged(path, f"tokenizer.ggml.{key} is not an array of {item_type.__name__}")


def _eos_token_ids(values: Mapping[str, Any]) -> list[int]:
    own = within(values, "tokenizer.ggml")
    pieces = zip(own.get("tokens", ()), own.get("token_type", ()), strict=False)
    by_text = [
        token
        for token, (piece, piece_type) in enumerate(pieces)
        if piece in _END_PIECES and piece_type == tokenizer_builders.PieceType.CONTROL
    ]
    by_role = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    return by_text + by_role


def _rotary_scaling(own: Mapping[str, Any], rope_factors: list[float] | None) -> dict[str, Any] | None:
    if rope_factors:
        return {"rope_type": "longrope", "short_factor": rope_factors, "long_factor": rope_factors}
    scaling = within(own, "rope.scaling")
    factor = scaling.get("factor", own.get("rope.scale_linear"))
    if not factor or scaling.get("type") == "none":
        return None
    trained = scaling.get("original_context_length", own.get("context_length"))
    return {
        "rope_type": scaling.get("type", "linear"),
        "factor": factor,
        "original_max_position_embeddings": trained,
    }


def within(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The values under a dotted prefix, without it."""
    return {
        key.removeprefix(f"{section}."): value
        for key, value in values.items()
        if key.startswith(f"{section}.")
    }
