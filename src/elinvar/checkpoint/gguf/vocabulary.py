"""Builds a tokenizer's files from GGUF's metadata."""

import json
from collections.abc import Mapping
from typing import Any

from elinvar.checkpoint import tokenizer_builders
from elinvar.checkpoint.gguf.metadata import within

_PRE_TOKENIZERS = {
    **dict.fromkeys(["default", "gpt-2"], "gpt2"),
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe", "falcon3"], "llama3"),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], "qwen2"),
    "smollm": "smollm",
    "tekken": "tekken",
}
# Deriving a piece's merges takes time that is quadratic in its length.
_MAX_PIECE_CHARS = 1 << 12
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""GGUF's names for special tokens, by Transformers' names."""


def tokenizer_files(values: Mapping[str, Any]) -> dict[str, str]:
    """The texts of the tokenizer.json and tokenizer_config.json that a file's metadata stands for."""
    own = within(values, "tokenizer.ggml")
    model = own.get("model")
    pre_tokenizer = _PRE_TOKENIZERS.get(str(own.get("pre", "default")))
    if model == "llama":
        _check_vocabulary(own, "scores")
        tokenizer = tokenizer_builders.sentencepiece(
            own["tokens"], own["scores"], own["token_type"], leading_space=own.get("add_space_prefix", True)
        )
    elif model == "gpt2" and pre_tokenizer:
        _check_vocabulary(own, "merges")
        # Unused pieces only pad the vocabulary, and must not be sampled.
        pieces = enumerate(zip(own["tokens"], own["token_type"], strict=True))
        ids = {piece: token for token, (piece, kind) in pieces if kind != tokenizer_builders.PieceType.UNUSED}
        tokenizer = tokenizer_builders.byte_level_bpe(ids, own["merges"], pre_tokenizer)
        tokenizer_builders.add_special_pieces(tokenizer, own["tokens"], own["token_type"])
    else:
        raise ValueError(f"its kind is {model!r}, split as {own.get('pre')!r}")
    adds_bos_by_default = model == "llama" or pre_tokenizer in ("llama3", "tekken")
    if "bos_token_id" in own and own.get("add_bos_token", adds_bos_by_default):
        tokenizer_builders.add_bos_token(tokenizer, own["bos_token_id"])

    settings = {
        f"{role}_token": own["tokens"][own[key]]
        for role, name in _ROLES.items()
        if (key := f"{name}_token_id") in own
    }
    templates = {
        "default": values.get("tokenizer.chat_template"),
        **within(values, "tokenizer.chat_template"),
    }
    settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def _check_vocabulary(own: Mapping[str, Any], needed: str) -> None:
    for key in ("tokens", "token_type", needed):
        if key not in own:
            raise ValueError(f"tokenizer.ggml.{key} is missing")
    count = len(own["tokens"])
    for key in {"token_type", needed} - {"merges"}:
        if len(own[key]) != count:
            raise ValueError(f"tokenizer.ggml.{key} has {len(own[key])} items, for {count} tokens")
    for key in (f"{name}_token_id" for name in _ROLES.values()):
        if key in own and (type(own[key]) is not int or not 0 <= own[key] < count):
            raise ValueError(f"tokenizer.ggml.{key} is not one of its {count} tokens")
    if max(map(len, own["tokens"]), default=0) > _MAX_PIECE_CHARS:
        raise ValueError(f"it has a token of over {_MAX_PIECE_CHARS} characters")
