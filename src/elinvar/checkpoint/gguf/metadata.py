"""The parts of GGUF's metadata that are read alike for every architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elinvar.checkpoint.gguf.layout import damaged
from elinvar.checkpoint.tokenizer_builders import PieceType

# Converters record only one end token, though chat models have several. llama.cpp knows them by text.
_END_PIECES = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<fim-pad>", "<fim-repo>", "<reponame>"),
    "<\uff5cend▁of▁sentence\uff5c>",
}
# Other vocabularies have these as plain text, such as HTML's tag for struck words.
_END_PIECES_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TOKENIZER_TYPES = {"tokens": (str,), "merges": (str,), "token_type": (int,), "scores": (float, int)}
"""The types of each array's items."""


def check_arrays(path: Path, values: Mapping[str, Any]) -> None:
    for key, item_types in _TOKENIZER_TYPES.items():
        items = values.get(f"tokenizer.ggml.{key}", [])
        if not isinstance(items, list) or not all(type(item) in item_types for item in items):
            raise damaged(path, f"tokenizer.ggml.{key} is not an array of {item_types[0].__name__}")


def end_ids(values: Mapping[str, Any]) -> list[int]:
    """The tokens that end an answer."""
    own = within(values, "tokenizer.ggml")
    pieces = zip(own.get("tokens", ()), own.get("token_type", ()), strict=False)
    by_text = {
        piece: token
        for token, (piece, piece_type) in enumerate(pieces)
        if piece in _END_PIECES or (piece in _END_PIECES_IF_CONTROL and piece_type == PieceType.CONTROL)
    }
    by_role = [own[key] for role in _END_ROLES if (key := f"{role}_token_id") in own]
    ids = [*by_text.values(), *by_role]
    # In Harmony's format, <|end|> closes a message, and the answer goes on with another.
    if {"<|return|>", "<|call|>"} <= by_text.keys() or {"<|flush|>", "<|calls|>"} <= by_text.keys():
        return [token for token in ids if token != by_text.get("<|end|>")]
    return ids


def within(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The values under a dotted prefix, without it."""
    return {
        key.removeprefix(f"{section}."): value
        for key, value in values.items()
        if key.startswith(f"{section}.")
    }
