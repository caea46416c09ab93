"""Builds the tokenizers of BERT and XLM-RoBERTa from bare vocabularies, as Transformers does."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONTINUATION = "##"
"""Marks a WordPiece that does not start a word."""


def word_piece(vocabulary: dict[str, int], unknown: str, normalizer: normalizers.BertNormalizer) -> Tokenizer:
    if unknown not in vocabulary:
        raise ValueError(f"it lacks the token {unknown!r}")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(CONTINUATION)
    return tokenizer


def unigram(
    pieces: Sequence[tuple[str, float]], unknown: int, charsmap: bytes, leading_space: bool
) -> Tokenizer:
    """`pieces` have their scores, and `charsmap` is SentencePiece's compiled normalization."""
    tokenizer = Tokenizer(models.Unigram(list(pieces), unknown))
    if charsmap:
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    tokenizer.pre_tokenizer = word_splitter(leading_space)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="always" if leading_space else "never")
    return tokenizer


def word_splitter(leading_space: bool) -> pre_tokenizers.PreTokenizer:
    """With `leading_space`, each word gets one, and all other white space is dropped."""
    if not leading_space:
        return pre_tokenizers.Metaspace(prepend_scheme="never")
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def frame_as_bert(tokenizer: Tokenizer, first: str, last: str) -> None:
    """`[CLS] A [SEP]`, and for a pair `[CLS] A [SEP] B [SEP]`, whose second half has the second type."""
    tokenizer.post_processor = processors.BertProcessing(
        _with_id(tokenizer, last), _with_id(tokenizer, first)
    )


def frame_as_roberta(tokenizer: Tokenizer, first: str, last: str) -> None:
    """`<s> A </s>`, and for a pair `<s> A </s></s> B </s>`, all of one type."""
    ends = _with_id(tokenizer, last), _with_id(tokenizer, first)
    tokenizer.post_processor = processors.RobertaProcessing(*ends, trim_offsets=False, add_prefix_space=False)


def _with_id(tokenizer: Tokenizer, piece: str) -> tuple[str, int]:
    if (token := tokenizer.token_to_id(piece)) is None:
        raise ValueError(f"it lacks the token {piece!r}")
    return piece, token
