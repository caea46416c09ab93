"""What Transformers' tokenizer classes for encoders add to a folder's files, or change in them."""

from collections.abc import Mapping

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from elinvar.checkpoint import tokenizer_encoders
from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import SetupError

_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
DEFAULT_TOKENS = {
    "Bert": _BERT_TOKENS,
    "MPNet": _ROBERTA_TOKENS | {"unk_token": "[UNK]"},
    "Roberta": _ROBERTA_TOKENS,
    "XLMRoberta": _ROBERTA_TOKENS,
}
"""Each class's special tokens by role, unless the files name others."""
_CLASS_OF_MODEL_TYPE = {
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "Bert"),
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_LIKE_BERT = ("DistilBert", "Electra", "MobileBert")
_WORD_PIECE_CLASSES = ("Bert", "MPNet")
_SENTENCEPIECE_CONTROLS = 3
"""XLM-RoBERTa's model starts with <unk>, <s> and </s>, in another order than its ids."""


def tokenizer_class(folder: ModelFolder) -> str:
    """The class that Transformers would choose, such as "Bert" for BertTokenizerFast."""
    config = folder.read_json("config.json")
    if not (name := folder.tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class")):
        model_type = str(config.get("model_type"))
        return _CLASS_OF_MODEL_TYPE.get(model_type, model_type)
    name = str(name).removesuffix("Fast").removesuffix("Tokenizer")
    return "Bert" if name in _LIKE_BERT else name


def as_its_class_has_it(folder: ModelFolder, text: str) -> str:
    """A tokenizer.json with the stage that its class makes anew from tokenizer_config.json."""
    name = tokenizer_class(folder)
    if name not in (*_WORD_PIECE_CLASSES, "XLMRoberta"):
        return text
    try:
        stages = msgspec.json.decode(text, type=dict[str, msgspec.Raw])  # The vocabulary is not parsed.
    except (msgspec.MsgspecError, RecursionError):
        return text  # Whoever loads it says what is wrong.
    if name in _WORD_PIECE_CLASSES and b'"BertNormalizer"' in bytes(stages.get("normalizer", b"")):
        stages["normalizer"] = msgspec.Raw(_bert_normalizer(folder).__getstate__())
    is_spaced = b'"Metaspace"' in bytes(stages.get("pre_tokenizer", b""))
    if name == "XLMRoberta" and is_spaced and _flag(folder, "add_prefix_space", True):
        stages["pre_tokenizer"] = msgspec.Raw(tokenizer_encoders.word_splitter(True).__getstate__())
    return msgspec.json.encode(stages).decode()


def from_word_pieces(folder: ModelFolder, named: Mapping[str, str]) -> Tokenizer:
    """Of vocab.txt. `named` has the special tokens by role."""
    name = _required_class(folder, "vocab.txt", *_WORD_PIECE_CLASSES)
    lines = (folder.read_text("vocab.txt") or "").removesuffix("\n").split("\n")
    vocabulary = {line.rstrip(): token for token, line in enumerate(lines)}
    tokenizer = tokenizer_encoders.word_piece(vocabulary, named["unk_token"], _bert_normalizer(folder))
    frame = tokenizer_encoders.frame_as_bert if name == "Bert" else tokenizer_encoders.frame_as_roberta
    frame(tokenizer, named["cls_token"], named["sep_token"])
    return tokenizer


def from_fairseq_model(folder: ModelFolder, named: Mapping[str, str]) -> Tokenizer:
    """Of sentencepiece.bpe.model, which despite its name is a unigram model."""
    from elinvar.checkpoint.sentencepiece_file import UNIGRAM, parse_model

    _required_class(folder, "sentencepiece.bpe.model", "XLMRoberta")
    model = parse_model(folder.read_bytes("sentencepiece.bpe.model") or b"")
    if not model.pieces or model.trainer.model_type != UNIGRAM:
        raise ValueError("it is not a unigram model")
    pieces = [
        *((named[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk")),
        *((piece.text, piece.score) for piece in model.pieces[_SENTENCEPIECE_CONTROLS:]),
        (named["mask_token"], 0.0),
    ]
    unknown = pieces.index((named["unk_token"], 0.0))
    leading_space = _flag(folder, "add_prefix_space", True)
    tokenizer = tokenizer_encoders.unigram(
        pieces, unknown, model.normalizer.precompiled_charsmap, leading_space
    )
    tokenizer_encoders.frame_as_roberta(tokenizer, named["bos_token"], named["eos_token"])
    return tokenizer


def finish_roberta(folder: ModelFolder, named: Mapping[str, str], tokenizer: Tokenizer) -> None:
    """Makes RoBERTa's tokenizer of GPT-2's."""
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(_flag(folder, "add_prefix_space", False))
    tokenizer.add_special_tokens([AddedToken(named["mask_token"], lstrip=True, normalized=False)])
    tokenizer_encoders.frame_as_roberta(tokenizer, named["cls_token"], named["sep_token"])


def _required_class(folder: ModelFolder, file: str, *known: str) -> str:
    if (name := tokenizer_class(folder)) not in known:
        raise SetupError(
            f"{folder.file(file)} is for the tokenizer class {name[:80]!r}, and is read only for "
            f"{' and '.join(known)}; name a folder that has a tokenizer.json with --tokenizer"
        )
    return name


def _bert_normalizer(folder: ModelFolder) -> normalizers.BertNormalizer:
    lowercase = _flag(folder, "do_lower_case", True)
    return normalizers.BertNormalizer(
        handle_chinese_chars=_flag(folder, "tokenize_chinese_chars", True),
        strip_accents=_flag(folder, "strip_accents", lowercase),
        lowercase=lowercase,
    )


def _flag(folder: ModelFolder, name: str, default: bool) -> bool:
    value = folder.tokenizer_config.get(name)
    if value is not None and not isinstance(value, bool):
        raise SetupError(f"{name} in {folder.file('tokenizer_config.json')} must be true or false")
    return default if value is None else value
