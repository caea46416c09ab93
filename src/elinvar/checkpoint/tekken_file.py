"""Reads Mistral's tekken.json: byte strings in the order of their merging, after a run of special tokens."""

import msgspec
from tokenizers import Tokenizer

from elinvar.checkpoint import tokenizer_builders
from elinvar.checkpoint.splitters import Splitter
from elinvar.checkpoint.tokenizer_builders import MAX_PIECE_CHARS, PieceType

# Files up to version 7 may leave their special tokens out.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_MAX_SPECIAL_TOKENS = 1 << 16


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: str


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def read_tekken(text: str) -> Tokenizer:
    file = msgspec.json.decode(text, type=_File)
    special = _special_tokens(file)
    pieces = _pieces(file)
    ids = {piece: token for token, piece in enumerate([*special, *pieces])}
    if len(ids) != file.config.default_vocab_size:
        raise ValueError("it lists a token twice")
    splitter = Splitter((file.config.pattern,), whole_words=True)
    tokenizer = tokenizer_builders.byte_level_bpe(ids, tokenizer_builders.derive_merges(pieces), splitter)
    tokenizer_builders.add_special_pieces(tokenizer, special, [PieceType.CONTROL] * len(special))
    if "<s>" in special:
        tokenizer_builders.add_ends(tokenizer, ids["<s>"])
    return tokenizer


def _special_tokens(file: _File) -> list[str]:
    """Their texts, by id. Ids that are only reserved get the names that Mistral gives them."""
    count = file.config.default_num_special_tokens
    if file.special_tokens is not None:
        named = {entry.rank: entry.token_str for entry in file.special_tokens}
        if len(named) != len(file.special_tokens):
            raise ValueError("two special tokens have the same rank")
    elif file.config.version in _EARLY_VERSIONS:
        named = dict(enumerate(_EARLY_SPECIAL_TOKENS))
    else:
        raise ValueError(f"special_tokens is missing, which version {file.config.version} needs")
    if not 0 <= count <= _MAX_SPECIAL_TOKENS or not all(0 <= rank < count for rank in named):
        raise ValueError(f"default_num_special_tokens is {count}, which does not fit its special tokens")
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def _pieces(file: _File) -> list[str]:
    """The ordinary tokens, in GPT-2's spelling. A file lists more than its model uses."""
    count = file.config.default_vocab_size - file.config.default_num_special_tokens
    used = sorted(file.vocab, key=lambda token: token.rank)[: max(count, 0)]
    if len(used) != count or any(token.rank != rank for rank, token in enumerate(used)):
        raise ValueError(f"vocab does not have each of the first {count} ranks once")
    if not all(0 < len(token.token_bytes) <= MAX_PIECE_CHARS for token in used):
        raise ValueError(f"it has a token that is empty, or over {MAX_PIECE_CHARS} bytes long")
    if sum(len(token.token_bytes) == 1 for token in used) != 256:
        raise ValueError("vocab does not have a token for each byte")
    letters = tokenizer_builders.byte_letters()
    return [token.token_bytes.decode("latin-1").translate(letters) for token in used]
