"""Translates the tokenizer in GGUF's metadata into a folder's files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from elinvar.checkpoint import splitters, tokenizer_builders
from elinvar.checkpoint.gguf import encoder_vocabulary
from elinvar.checkpoint.gguf.metadata import within
from elinvar.checkpoint.tokenizer_builders import MAX_PIECE_CHARS, PieceType

_NAMES = {
    splitters.GGUF_DEFAULT: "default",
    splitters.GPT2: (
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 roberta-bpe"
    ),
    replace(splitters.GPT2, nfc=True): "modern-bert",
    splitters.STARCODER: "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2",
    # SmolLM3 is stored as smaug-bpe. It has Llama 3's whole words, which llama.cpp overlooks.
    splitters.LLAMA3: "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 glm4 glm5 smaug-bpe",
    splitters.CL100K: "dbrx chatglm-bpe",
    splitters.QWEN2: "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez",
    splitters.QWEN3_5: "qwen35",
    splitters.STABLELM2: "stablelm2 hunyuan solar-open grok-2",
    splitters.TEKKEN: "tekken pixtral",
    splitters.O200K: "gpt-4o llama4 kanana2 talkie minimax-m2",
    splitters.MINICPM5: "minicpm5",
    splitters.SEED_CODER: "seed-coder",
    splitters.BLOOM: "bloom poro-chat gpt3-finnish",
    splitters.FALCON: "falcon",
    splitters.DEEPSEEK_CODER: "deepseek-coder",
    splitters.DEEPSEEK_LLM: "deepseek-llm",
    splitters.DEEPSEEK_V3: "deepseek-v3 hunyuan-dense joyai-llm hy_v4",
}
SPLITTERS = {name: splitter for splitter, names in _NAMES.items() for name in names.split()}
"""By the value of tokenizer.ggml.pre."""
_ADD_BOS_BY_DEFAULT = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0"),
    *("lfm2", "tekken", "pixtral"),
)
_LIKE_BERT = ("bert", "nomic-bert", "modern-bert")
"""The architectures whose texts are framed as BERT's or RoBERTa's."""
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""GGUF's names for special tokens, by Transformers' names."""
_NO_SPLITTER = (
    "does not say how its tokenizer splits text (tokenizer.ggml.pre), so llama.cpp's default is used, and "
    "answers may be worse. Convert it again, or name the original model with --tokenizer"
)


def tokenizer_files(values: Mapping[str, Any]) -> dict[str, str]:
    """The texts of the tokenizer.json and tokenizer_config.json that a file's metadata stands for."""
    own = within(values, "tokenizer.ggml")
    model = own.get("model")
    pre = str(own.get("pre") or "default")
    settings: dict[str, Any] = {}
    architecture = values.get("general.architecture")
    if model == "bert":
        _check_vocabulary(own, "token_type")
        tokenizer = encoder_vocabulary.word_piece(own)
    elif model == "t5" and architecture in _LIKE_BERT:
        _check_vocabulary(own, "scores")
        tokenizer = encoder_vocabulary.unigram(own)
    elif model == "llama":
        tokenizer = _sentencepiece(own, _is_phi3(values))
    elif model == "gemma4" or (model, pre) == ("gpt2", "gemma4"):
        tokenizer = _bpe(own, None)
        pre = "gemma4"
    elif model == "gpt2" and pre in SPLITTERS:
        splitter = SPLITTERS[pre]
        tokenizer = _bpe(own, replace(splitter, nfc=bool(own.get("normalizer.nfc", splitter.nfc))))
        if pre == "default":
            settings["elinvar_warning"] = _NO_SPLITTER
    else:
        raise ValueError(f"its kind is {model!r}, split as {own.get('pre')!r}")
    if model != "bert" and (own.get("normalizer.lowercase") or own.get("normalizer.strip_accents")):
        raise ValueError("it takes away case or accents")
    if architecture in _LIKE_BERT:
        encoder_vocabulary.frame(tokenizer, own)
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # So that it stays as it is once converted.
    else:
        pools = architecture == "gemma-embedding" or bool(values.get(f"{architecture}.pooling_type"))
        _add_ends(tokenizer, own, pre, pools)

    for role, name in _ROLES.items():
        if (key := f"{name}_token_id") in own:
            settings[f"{role}_token"] = own["tokens"][own[key]]
    templates = {
        "default": values.get("tokenizer.chat_template"),
        **within(values, "tokenizer.chat_template"),
    }
    if isinstance(rerank := templates.pop("rerank", None), str):
        templates["default"] = encoder_vocabulary.pair_template(rerank)
    settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def _add_ends(tokenizer: Tokenizer, own: Mapping[str, Any], pre: str, pools: bool) -> None:
    """A prompt that is to be continued never gets the end token."""
    by_default = own["model"] == "llama" or pre in _ADD_BOS_BY_DEFAULT
    # Early files of Gemma 4 say that it has no BOS token, without which it fails.
    adds_bos = pre == "gemma4" or own.get("add_bos_token", by_default)
    start = own.get("bos_token_id") if adds_bos else None
    end = own.get("eos_token_id") if pools and own.get("add_eos_token") else None
    tokenizer_builders.add_ends(tokenizer, start, end)


def _is_phi3(values: Mapping[str, Any]) -> bool:
    names = f"{values.get('general.architecture')} {values.get('general.name')}".lower()
    return "phi3" in names or "phi-3" in names


def _sentencepiece(own: Mapping[str, Any], is_phi3: bool) -> Tokenizer:
    _check_vocabulary(own, "scores")
    # GGUF has no place to say that Phi-3's markers swallow the white space after them.
    stripping = set(own["tokens"]) - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else ()
    return tokenizer_builders.sentencepiece(
        own["tokens"],
        own["scores"],
        own["token_type"],
        leading_space=own.get("add_space_prefix", True),
        stripping=stripping,
    )


def _bpe(own: Mapping[str, Any], splitter: splitters.Splitter | None) -> Tokenizer:
    """Without a splitter, its pieces are of characters and not of bytes."""
    _check_vocabulary(own, "merges")
    # Unused pieces only pad the vocabulary, and must not be sampled.
    pieces = enumerate(zip(own["tokens"], own["token_type"], strict=True))
    ids = {piece: token for token, (piece, kind) in pieces if kind != PieceType.UNUSED}
    merges = tokenizer_builders.parse_merges(own["merges"])
    if splitter:
        tokenizer = tokenizer_builders.byte_level_bpe(ids, merges, splitter)
    else:
        tokenizer = tokenizer_builders.character_bpe(ids, merges)
    tokenizer_builders.add_special_pieces(tokenizer, own["tokens"], own["token_type"])
    return tokenizer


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
    if max(map(len, own["tokens"]), default=0) > MAX_PIECE_CHARS:
        raise ValueError(f"it has a token of over {MAX_PIECE_CHARS} characters")
