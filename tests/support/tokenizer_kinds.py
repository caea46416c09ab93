"""A tokenizer of each kind that models have."""

import shutil

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers, processors

from elinvar.checkpoint.gguf.vocabulary import SPLITTERS
from elinvar.checkpoint.locate import locate, locate_tokenizer
from elinvar.checkpoint.tokenizer_files import tokenizer_json
from elinvar.text.tokenizer import Tokenizer

SENTENCEPIECE = {
    "sentencepiece": {},
    "not legacy": {},
    "unigram": {"model_type": "unigram"},
    "normalizing": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
}


@pytest.fixture(scope="module", params=["smollm", "llama3", "qwen2", "tekken", "stripping", *SENTENCEPIECE])
def tokenizer_pair(request, small_model, tmp_path_factory):
    """Our tokenizer and the library's. The byte-level ones split SmolLM2's vocabulary by others' patterns."""
    from tests.support import spm, tiny  # The wheels' tests have no sentencepiece.

    folder = tmp_path_factory.mktemp("tokenizer")
    kind = request.param
    shutil.copy(locate(small_model).file("config.json"), folder)
    if kind in SENTENCEPIECE:
        spm.train(folder, allow_whitespace_only_pieces=True, **SENTENCEPIECE[kind])
        tiny.edit_json(folder / "tokenizer_config.json", legacy=kind != "not legacy")
    else:
        inner = tokenizers.Tokenizer.from_str(tokenizer_json(locate(small_model)))
        if kind == "stripping":
            inner.add_tokens([AddedToken("<s>", lstrip=True, rstrip=True)])
            inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
            inner.post_processor = processors.RobertaProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
        elif kind != "smollm":
            split = pre_tokenizers.Split(Regex(SPLITTERS[kind].patterns[0]), "isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            inner.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
            inner.normalizer = tokenizers.normalizers.NFC() if kind == "qwen2" else None
        inner.save(str(folder / "tokenizer.json"))
    found = locate_tokenizer(str(folder))
    return Tokenizer(found), tokenizers.Tokenizer.from_str(tokenizer_json(found))
