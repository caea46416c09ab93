"""The tokenizers of BERT and XLM-RoBERTa in GGUF, and what embedders and rerankers put around a text.

`own` is always the metadata under tokenizer.ggml.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from elinvar.checkpoint import tokenizer_builders, tokenizer_encoders
from elinvar.checkpoint.tokenizer_builders import SPACE, PieceType

_MASKS = ("[MASK]", "<mask>")
# What a rerank template has in place of texts. Qwen3's holds an instruction, which a prompt replaces.
_SLOT = re.compile(r"\{(?P<role>query|document)\}|(?<=<Instruct>: )(?P<instruction>[^\n{]+)(?=\n)")


def word_piece(own: Mapping[str, Any]) -> Tokenizer:
    pieces = [_word_piece(piece, kind) for piece, kind in zip(own["tokens"], own["token_type"], strict=True)]
    kinds = enumerate(own["token_type"])
    ids = {pieces[token]: token for token, kind in kinds if kind != PieceType.UNUSED}
    # Older files do not say whether there is case, but an uncased vocabulary has no capital letters.
    lowercase = bool(own.get("normalizer.lowercase", "A" not in ids))
    strip_accents = bool(own.get("normalizer.strip_accents", lowercase))
    normalizer = normalizers.BertNormalizer(strip_accents=strip_accents, lowercase=lowercase)
    unknown = pieces[own["unknown_token_id"]] if "unknown_token_id" in own else "[UNK]"
    tokenizer = tokenizer_encoders.word_piece(ids, unknown, normalizer)
    for piece, kind in zip(pieces, own["token_type"], strict=True):
        if kind == PieceType.USER_DEFINED:
            tokenizer.add_tokens([piece])
        elif kind in (PieceType.CONTROL, PieceType.UNKNOWN):
            tokenizer.add_special_tokens([piece])
    return tokenizer


def _word_piece(piece: str, kind: int) -> str:
    """The converter marks the pieces that start a word, and not those that continue one."""
    if len(piece) > 1 and piece.startswith(SPACE):
        return piece[1:]
    is_bracketed = piece.startswith("[") and piece.endswith("]")  # Early converters left all such alone.
    return piece if kind != PieceType.NORMAL or is_bracketed else tokenizer_encoders.CONTINUATION + piece


def unigram(own: Mapping[str, Any]) -> Tokenizer:
    pieces = list(own["tokens"])
    kinds = list(own["token_type"])
    if PieceType.UNKNOWN not in kinds:
        raise ValueError("it has no token for what is unknown")
    count = 1 + max(token for token, kind in enumerate(kinds) if kind != PieceType.UNUSED)
    scored = list(zip(pieces[:count], own["scores"], strict=False))
    if count < len(pieces) and "<mask>" not in pieces:  # The converter leaves padding in its place.
        pieces[count], kinds[count] = "<mask>", PieceType.CONTROL
        scored.append(("<mask>", 0.0))
    # Some files have it as signed bytes.
    charsmap = bytes(byte & 0xFF for byte in own.get("precompiled_charsmap", ()))
    leading_space = own.get("add_space_prefix", True) or own.get("metaspace.prepend_scheme") == "always"
    tokenizer = tokenizer_encoders.unigram(scored, kinds.index(PieceType.UNKNOWN), charsmap, leading_space)
    tokenizer_builders.add_special_pieces(tokenizer, pieces, kinds)
    return tokenizer


def frame(tokenizer: Tokenizer, own: Mapping[str, Any]) -> None:
    """Puts BERT's or RoBERTa's tokens around a text, and between those of a pair.

    They are known by their texts if they can be, since the converter copies stray ids from config.json.
    """
    if tokenizer.token_to_id("[CLS]") is not None:
        tokenizer_encoders.frame_as_bert(tokenizer, "[CLS]", "[SEP]")
    elif tokenizer.token_to_id("<s>") is not None:
        tokenizer_encoders.frame_as_roberta(tokenizer, "<s>", "</s>")
    elif "bos_token_id" in own and "eos_token_id" in own:
        ends = (str(tokenizer.id_to_token(own[key])) for key in ("bos_token_id", "eos_token_id"))
        tokenizer_encoders.frame_as_bert(tokenizer, *ends)
    else:
        raise ValueError("it names no tokens to start and end a text")
    # GGUF has no place to say that a mask swallows the white space before it.
    for added in tokenizer.get_added_tokens_decoder().values():
        if added.content in _MASKS:
            tokenizer.add_special_tokens([AddedToken(added.content, lstrip=True, normalized=False)])


def pair_template(source: str) -> str:
    """llama.cpp's rerank template, as Jinja for messages with the roles "system", "query" and "document"."""
    parts = []
    end = 0
    for slot in _SLOT.finditer(source):
        given = (
            f"messages | selectattr('role', 'eq', '{slot['role'] or 'system'}') | map(attribute='content')"
        )
        otherwise = f" | default({_literal(slot['instruction'])})" if slot["instruction"] else ""
        parts += [_literal(source[end : slot.start()]), f"{given} | first{otherwise}"]
        end = slot.end()
    return "".join(f"{{{{ {part} }}}}" for part in [*parts, _literal(source[end:])])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
