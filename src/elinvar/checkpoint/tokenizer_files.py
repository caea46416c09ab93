"""Gives a folder's tokenizer as the text of a tokenizer.json, whichever files it is kept in."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers

from elinvar.checkpoint import splitters, tokenizer_builders, tokenizer_classes
from elinvar.checkpoint.disk_cache import cached_by_key
from elinvar.checkpoint.folder import VOCABULARY_FILES, ModelFolder
from elinvar.checkpoint.tekken_file import read_tekken
from elinvar.errors import SetupError

_log = logging.getLogger(__name__)

# All that a converted tokenizer depends on.
_SOURCE_FILES = (*VOCABULARY_FILES, "config.json")


def tokenizer_json(folder: ModelFolder) -> str:
    """The folder's own tokenizer.json, or one that is converted from its other files."""
    if (text := folder.read_text("tokenizer.json")) is not None:
        if warning := folder.tokenizer_config.get("elinvar_warning"):
            _warn_once(f"{folder.file('tokenizer.json').parent} {warning}")
        return tokenizer_classes.as_its_class_has_it(folder, text)
    builders: dict[str, Callable[[ModelFolder], Tokenizer]] = {
        "tokenizer.model": _from_sentencepiece,
        "merges.txt": _from_merges,
        "tekken.json": _from_tekken,
        "vocab.txt": partial(tokenizer_classes.from_word_pieces, named=named_tokens(folder)),
        "sentencepiece.bpe.model": partial(tokenizer_classes.from_fairseq_model, named=named_tokens(folder)),
    }
    for name, build in builders.items():
        if not folder.has(name):
            continue
        try:
            sources = {each: folder.read_bytes(each) for each in _SOURCE_FILES}
            return str(cached_by_key(["tokenizer", sources], partial(_convert, build, folder)))
        except SetupError:
            raise
        except Exception as error:  # The libraries raise nothing more specific.
            raise SetupError(
                f"{folder.file(name)} is not a valid tokenizer ({error}); download it again, or name "
                "another with --tokenizer"
            ) from error
    raise SetupError(
        f"{folder.file('tokenizer.json').parent} has no tokenizer.json, and none of {', '.join(builders)}; "
        "name a tokenizer with --tokenizer"
    )


def named_tokens(folder: ModelFolder) -> dict[str, str]:
    """The special tokens' texts by role, such as "bos_token".

    Transformers does not save the defaults of its tokenizer classes, so those are filled in.
    """
    named = {}
    if defaults := tokenizer_classes.DEFAULT_TOKENS.get(tokenizer_classes.tokenizer_class(folder)):
        named = dict(defaults)
    elif folder.has("tokenizer.model"):
        named = {"bos_token": "<s>", "eos_token": "</s>"}
    elif folder.has("merges.txt") and not folder.has("tokenizer.json"):
        named = {"eos_token": "<|endoftext|>"}
    elif folder.has("tekken.json") and not folder.has("tokenizer.json"):
        named = {"bos_token": "<s>", "eos_token": "</s>"}
    for source in (folder.read_json("special_tokens_map.json"), folder.tokenizer_config):
        for role, value in source.items():
            text = value.get("content") if isinstance(value, dict) else value
            if role.endswith("_token") and isinstance(text, str):
                named[role] = text
    return named


@cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)


def _from_tekken(folder: ModelFolder) -> Tokenizer:
    return read_tekken(folder.read_text("tekken.json") or "")


def _from_sentencepiece(folder: ModelFolder) -> Tokenizer:
    from elinvar.checkpoint.sentencepiece_file import BPE, UNIGRAM, parse_model

    settings = folder.tokenizer_config
    model = parse_model(folder.read_bytes("tokenizer.model") or b"")
    trainer = model.trainer
    normalizer = model.normalizer
    if not model.pieces or trainer.model_type not in (UNIGRAM, BPE) or trainer.treat_whitespace_as_suffix:
        raise ValueError("it is neither a BPE nor a unigram model with leading spaces")
    normalization: list[normalizers.Normalizer] = []
    if normalizer.precompiled_charsmap:
        normalization.append(normalizers.Precompiled(normalizer.precompiled_charsmap))
    if normalizer.remove_extra_whitespaces:
        normalization += [
            normalizers.Replace(Regex(r"\A +| +\z"), ""),
            normalizers.Replace(Regex(" {2,}"), " "),
        ]
    tokenizer = tokenizer_builders.sentencepiece(
        [piece.text for piece in model.pieces],
        [piece.score for piece in model.pieces],
        [piece.type for piece in model.pieces],
        leading_space=normalizer.add_dummy_prefix and settings.get("add_prefix_space") is not False,
        after_special_tokens=settings.get("legacy") is not False,
        unigram=trainer.model_type == UNIGRAM,
        normalization=normalization,
    )
    if trainer.bos_id >= 0 and settings.get("add_bos_token") is not False:
        tokenizer_builders.add_ends(tokenizer, trainer.bos_id)
    return tokenizer


def _from_merges(folder: ModelFolder) -> Tokenizer:
    merges = tokenizer_builders.parse_merges(
        line
        for line in (folder.read_text("merges.txt") or "").splitlines()
        if line and not line.startswith("#version")
    )
    class_name = tokenizer_classes.tokenizer_class(folder)
    splitter = splitters.QWEN2 if "qwen" in class_name.lower() else splitters.GPT2
    tokenizer = tokenizer_builders.byte_level_bpe(folder.read_json("vocab.json"), merges, splitter)
    if class_name == "Roberta":
        tokenizer_classes.finish_roberta(folder, named_tokens(folder), tokenizer)
    return tokenizer


def _added_tokens(folder: ModelFolder) -> dict[int, dict[str, Any]]:
    older = {token: {"content": text} for text, token in folder.read_json("added_tokens.json").items()}
    return older | {
        int(token): entry for token, entry in folder.tokenizer_config.get("added_tokens_decoder", {}).items()
    }


def _convert(build: Callable[[ModelFolder], Tokenizer], folder: ModelFolder) -> str:
    """Builds the tokenizer, gives it the folder's added and special tokens, and returns it as JSON."""
    tokenizer = build(folder)
    for token, entry in sorted(_added_tokens(folder).items()):
        options = {
            name: bool(entry.get(name))
            for name in ("single_word", "lstrip", "rstrip", "normalized", "special")
        }
        tokenizer.add_tokens([AddedToken(entry["content"], **options)])
        if tokenizer.token_to_id(entry["content"]) != token:
            raise ValueError(f"the added token {entry['content']!r} cannot have the id {token}")
    named = named_tokens(folder)
    special = [*named.values(), *(folder.tokenizer_config.get("additional_special_tokens") or ())]
    known = {entry.content for entry in tokenizer.get_added_tokens_decoder().values() if entry.special}
    tokenizer.add_special_tokens(
        [
            text
            for text in special
            if isinstance(text, str) and text not in known and tokenizer.token_to_id(text) is not None
        ]
    )
    bos_id = tokenizer.token_to_id(named.get("bos_token", ""))
    is_framed = tokenizer_classes.tokenizer_class(folder) in tokenizer_classes.DEFAULT_TOKENS
    if folder.tokenizer_config.get("add_bos_token") and not is_framed:
        tokenizer_builders.add_ends(tokenizer, bos_id)
    return str(tokenizer.to_str())
