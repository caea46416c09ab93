"""Builds a tokenizer from a bare vocabulary, as SentencePiece, GGUF and older folders store it."""

from collections.abc import Sequence
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLIT_PATTERNS = {
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
}


class PieceType(IntEnum):
    """The type of a vocabulary entry. SentencePiece and GGUF number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level_bpe(vocabulary: dict[str, int], merges: Sequence[str], pre_tokenizer: str) -> Tokenizer:
    """A byte-level BPE tokenizer. `pre_tokenizer` is gpt2, smollm, llama3, qwen2 or tekken."""
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=pre_tokenizer in ("llama3", "tekken")))
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre_tokenizer not in _SPLIT_PATTERNS)
    ]
    if pre_tokenizer in _SPLIT_PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(_SPLIT_PATTERNS[pre_tokenizer]), "isolated"))
    elif pre_tokenizer == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if pre_tokenizer == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(
    pieces: Sequence[str],
    scores: Sequence[float],
    piece_types: Sequence[int],
    *,
    leading_space: bool,
    after_special_tokens: bool = True,
    unigram: bool = False,
    normalization: Sequence[normalizers.Normalizer] = (),
) -> Tokenizer:
    """A tokenizer that acts as SentencePiece's BPE or `unigram` model does.

    With `leading_space`, a text gets a space at its start. With `after_special_tokens` as well, it
    gets one after each special token, which is Transformers' legacy behaviour.
    """
    unknown = piece_types.index(PieceType.UNKNOWN) if PieceType.UNKNOWN in piece_types else None
    byte_fallback = PieceType.BYTE in piece_types
    if unigram:
        tokenizer = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), unknown, byte_fallback))
    else:
        ids = {piece: token for token, piece in enumerate(pieces)}
        named = {} if unknown is None else {"unk_token": pieces[unknown]}
        tokenizer = Tokenizer(
            models.BPE(
                ids, _merges(pieces, scores, piece_types), fuse_unk=True, byte_fallback=byte_fallback, **named
            )
        )
    steps = [*normalization]
    if leading_space and not after_special_tokens:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    elif leading_space:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = decoders.Strip(" ", 1 if leading_space else 0, 0)
    tokenizer.decoder = decoders.Sequence([*decoding, strip])
    add_special_pieces(tokenizer, pieces, piece_types)
    return tokenizer


def _merges(
    pieces: Sequence[str], scores: Sequence[float], piece_types: Sequence[int]
) -> list[tuple[str, str]]:
    """BPE merges, best first, derived from the pieces' scores.

    SentencePiece joins whichever neighbours make the best-scored piece. Among the ways to make one
    piece it takes the leftmost pair, which in a run of one character is the longest left half.
    """
    score_of = {
        piece: score
        for piece, score, kind in zip(pieces, scores, piece_types, strict=True)
        if kind == PieceType.NORMAL
    }
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(score_of, key=score_of.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in score_of and piece[cut:] in score_of
    ]


def add_special_pieces(tokenizer: Tokenizer, pieces: Sequence[str], piece_types: Sequence[int]) -> None:
    """Makes control and user-defined pieces added tokens, which are matched before a text is split."""
    tokenizer.add_tokens(
        [
            AddedToken(piece, normalized=False, special=kind != PieceType.USER_DEFINED)
            for piece, kind in zip(pieces, piece_types, strict=True)
            if kind in (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
        ]
    )


def add_bos_token(tokenizer: Tokenizer, token: int) -> None:
    """Makes every text start with this token."""
    processor = {"id": "start", "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
    tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[processor])
