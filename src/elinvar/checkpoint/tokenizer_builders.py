"""Builds a tokenizer from a bare vocabulary, as SentencePiece, GGUF and older folders store it."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import TypeAlias

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from elinvar.checkpoint.splitters import Splitter

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
MAX_PIECE_CHARS = 1 << 12
"""Deriving a piece's merges takes time that is quadratic in its length."""

Merge: TypeAlias = tuple[str, str]


class PieceType(IntEnum):
    """The type of a vocabulary entry. SentencePiece and GGUF number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level_bpe(vocabulary: dict[str, int], merges: list[Merge], splitter: Splitter) -> Tokenizer:
    """A BPE tokenizer whose pieces spell bytes as GPT-2's do."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitter.whole_words))
    if splitter.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitter.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def character_bpe(vocabulary: dict[str, int], merges: list[Merge]) -> Tokenizer:
    """A BPE tokenizer with SentencePiece's spelling and its own merges, as Gemma 4 has. It cuts no words."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = decoders.Sequence(_sentencepiece_decoders())
    return tokenizer


def byte_letters() -> list[str]:
    """GPT-2's letter for each byte: printable ones as themselves, the others from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def parse_merges(lines: Iterable[str]) -> list[Merge]:
    """Merges that are written as "left right"."""
    return [(left, right) for left, _, right in (line.partition(" ") for line in lines)]


def derive_merges(pieces: Sequence[str]) -> list[Merge]:
    """The merges of a tokenizer that joins whichever neighbours make the earliest of `pieces`.

    Among the ways to make one piece it takes the leftmost pair, which in a run of one character is the
    longest left half.
    """
    known = set(pieces)
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]


def sentencepiece(
    pieces: Sequence[str],
    scores: Sequence[float],
    piece_types: Sequence[int],
    *,
    leading_space: bool,
    after_special_tokens: bool = True,
    unigram: bool = False,
    normalization: Sequence[normalizers.Normalizer] = (),
    stripping: Collection[str] = (),
) -> Tokenizer:
    """A tokenizer that acts as SentencePiece's BPE or `unigram` model does.

    With `leading_space`, a text gets a space at its start. With `after_special_tokens` as well, it
    gets one after each special token, which is Transformers' legacy behaviour. The special tokens in
    `stripping` swallow the white space after them.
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
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    elif leading_space:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = decoders.Strip(" ", 1 if leading_space else 0, 0)
    tokenizer.decoder = decoders.Sequence([*_sentencepiece_decoders(), strip])
    add_special_pieces(tokenizer, pieces, piece_types, stripping)
    return tokenizer


def _sentencepiece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def _merges(pieces: Sequence[str], scores: Sequence[float], piece_types: Sequence[int]) -> list[Merge]:
    """SentencePiece joins whichever neighbours make the best-scored piece."""
    score_of = {
        piece: score
        for piece, score, kind in zip(pieces, scores, piece_types, strict=True)
        if kind == PieceType.NORMAL
    }
    return derive_merges(sorted(score_of, key=score_of.__getitem__, reverse=True))


def add_special_pieces(
    tokenizer: Tokenizer, pieces: Sequence[str], piece_types: Sequence[int], stripping: Collection[str] = ()
) -> None:
    """Makes control and user-defined pieces added tokens, which are matched before a text is split."""
    tokenizer.add_tokens(
        [
            AddedToken(
                piece, rstrip=piece in stripping, normalized=False, special=kind != PieceType.USER_DEFINED
            )
            for piece, kind in zip(pieces, piece_types, strict=True)
            if kind in (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
        ]
    )


def add_ends(tokenizer: Tokenizer, start: int | None, end: int | None = None) -> None:
    """Makes every text start and end with these tokens."""
    ends = {name: token for name, token in (("start", start), ("end", end)) if token is not None}
    if not ends:
        return
    template = " ".join(name for name in ("start", "$A", "end") if name == "$A" or name in ends)
    tokens = [
        {"id": name, "ids": [token], "tokens": [tokenizer.id_to_token(token)]} for name, token in ends.items()
    ]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)
