"""Builds a tokenizer from a bare vocabulary, as SentencePiece, GGUF and older folders store it."""

from collections.abc import Sequence
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = {
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
}


class Kind(IntEnum):
    """Of a piece. SentencePiece and GGUF number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level(vocabulary: dict[str, int], merges: Sequence[str], splitting: str) -> Tokenizer:
    """`splitting` is gpt2, smollm, llama3, qwen2 or tekken."""
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=splitting in ("llama3", "tekken")))
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting not in _WORDS)
    ]
    if splitting in _WORDS:
        steps.insert(0, pre_tokenizers.Split(Regex(_WORDS[splitting]), "isolated"))
    elif splitting == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if splitting == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def sentence_pieces(
    pieces: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    *,
    leading_space: bool,
    after_special_tokens: bool = True,
    unigram: bool = False,
    cleaning: Sequence[normalizers.Normalizer] = (),
) -> Tokenizer:
    """With `leading_space`, a text gets one at its start, and perhaps `after_special_tokens` too."""
    unknown = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else None
    has_bytes = Kind.BYTE in kinds
    if unigram:
        tokenizer = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), unknown, has_bytes))
    else:
        ids = {piece: token for token, piece in enumerate(pieces)}
        named = {} if unknown is None else {"unk_token": pieces[unknown]}
        tokenizer = Tokenizer(
            models.BPE(ids, _merges(pieces, scores, kinds), fuse_unk=True, byte_fallback=has_bytes, **named)
        )
    steps = [*cleaning]
    if leading_space and not after_special_tokens:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    elif leading_space:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    spelling = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", int(leading_space), 0)])
    add_whole_pieces(tokenizer, pieces, kinds)
    return tokenizer


def _merges(pieces: Sequence[str], scores: Sequence[float], kinds: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored piece. Among the ways to make
    one piece it takes the leftmost pair, which in a run of one character is the longest left half."""
    score_of = {
        piece: score for piece, score, kind in zip(pieces, scores, kinds, strict=True) if kind == Kind.NORMAL
    }
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(score_of, key=score_of.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in score_of and piece[cut:] in score_of
    ]


def add_whole_pieces(tokenizer: Tokenizer, pieces: Sequence[str], kinds: Sequence[int]) -> None:
    """Control and user-defined pieces are found in a text before it is split."""
    tokenizer.add_tokens(
        [
            AddedToken(piece, normalized=False, special=kind != Kind.USER_DEFINED)
            for piece, kind in zip(pieces, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )


def begin_with(tokenizer: Tokenizer, token: int) -> None:
    """Makes every text start with this token."""
    processor = {"id": "start", "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
    tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[processor])
