"""Encoders' tokenizers, from any of their files, give Transformers' ids and types."""

import itertools
import json
import random
import shutil

import pytest
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import pre_tokenizers

from benchmarks.peers.llama_cpp_source import source_folder
from elinvar import SetupError
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.gguf import vocabulary
from elinvar.checkpoint.gguf.layout import LayoutReader
from elinvar.checkpoint.tokenizer_builders import byte_letters
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text
from tests.support import spm, tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
AWKWARD = [
    *("日本語", "ﬁ", "🙂", "Café", "e\u0301", "İstanbul", "Привет", "▁", "##a", "x" * 150),
    *("[MASK]", "<mask>", "[SEP]", "</s>", "[unused3]", "\n", "\t", "   ", "\u00a0", "\u200b"),
]


def texts():
    rng = random.Random(0)
    words = sample_text()[:600].split() + AWKWARD * 3
    return [rng.choice([" ", ""]).join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(200)]


def assert_same_tokens(folder, reference):
    ours = Tokenizer(ModelFolder(folder)).inner
    theirs = transformers.AutoTokenizer.from_pretrained(reference)
    for pair in [*itertools.pairwise(texts()), (sample_text()[:1500], "long")]:
        for given in (pair[:1], pair):
            found, expected = ours.encode(*given), theirs(*given, return_token_type_ids=True)
            assert (found.ids, found.type_ids) == (expected["input_ids"], expected["token_type_ids"]), given


def copy_files(folder, model, *names):
    for name in ("config.json", "tokenizer_config.json", *names):
        shutil.copy(hf_hub_download(model, name), folder)
    return folder


@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}],
    ids=str,
)
def test_bert_follows_its_config_and_is_neither_padded_nor_cut(tmp_path, file, settings):
    tiny.edit_json(copy_files(tmp_path, MINILM, file) / "tokenizer_config.json", **settings)
    assert_same_tokens(tmp_path, tmp_path)


def test_a_lone_vocabulary_saved_on_windows(tmp_path):
    copy_files(tmp_path, MINILM, "vocab.txt")
    (folder := tmp_path / "windows").mkdir()
    shutil.copy(tmp_path / "config.json", folder)
    (folder / "vocab.txt").write_text((tmp_path / "vocab.txt").read_text(), "utf-8-sig", newline="\r\n")
    assert_same_tokens(folder, tmp_path)


def test_mpnets_vocabulary(tmp_path):
    copy_files(tmp_path, "sentence-transformers/all-mpnet-base-v2", "vocab.txt")
    assert_same_tokens(tmp_path, tmp_path)


def test_robertas_vocabulary_with_merges(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *byte_letters(), "at", "<mask>"]
    (tmp_path / "vocab.json").write_text(json.dumps(dict(zip(pieces, itertools.count()))))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na t\n")
    mask = {"content": "<mask>", "lstrip": True, "special": True}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={len(pieces) - 1: mask})
    assert_same_tokens(tmp_path, tmp_path)


def test_xlm_roberta_drops_spaces_that_its_file_would_keep(tmp_path):
    spm.train(tmp_path, model_type="unigram", byte_fallback=False, normalization_rule_name="nmt_nfkc")
    (tmp_path / "tokenizer.model").rename(tmp_path / "sentencepiece.bpe.model")
    (tmp_path / "config.json").write_text('{"model_type": "xlm-roberta"}')
    saved = Tokenizer(ModelFolder(tmp_path)).inner
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    saved.save(str(tmp_path / "tokenizer.json"))
    assert_same_tokens(tmp_path, tmp_path)


@pytest.mark.parametrize("cased", [False, True])
def test_an_old_gguf_vocabulary_shows_whether_it_has_case(tmp_path, cased):
    path = source_folder() / "models/ggml-vocab-bert-bge.gguf"
    with path.open("rb") as file:
        values, _ = LayoutReader(path, file).read()
    values = {key: value for key, value in values.items() if ".normalizer." not in key}
    (reference := tmp_path / "reference").mkdir()
    copy_files(reference, MINILM, "vocab.txt")
    if cased:
        values["tokenizer.ggml.tokens"][1] = "▁A"
        pieces = (reference / "vocab.txt").read_text()
        (reference / "vocab.txt").write_text(pieces.replace("[unused0]", "A"))
        tiny.edit_json(reference / "tokenizer_config.json", do_lower_case=False)
    for name, text in (vocabulary.tokenizer_files(values) | {"config.json": "{}"}).items():
        (tmp_path / name).write_text(text)
    assert_same_tokens(tmp_path, reference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "vocab.txt is for the tokenizer class 'BertJapanese'"),
        ({"do_lower_case": "false"}, "do_lower_case in .* must be true or false"),
        ({"cls_token": "<cls>"}, "vocab.txt is not a valid tokenizer .*lacks the token '<cls>'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, settings, message):
    tiny.edit_json(copy_files(tmp_path, MINILM, "vocab.txt") / "tokenizer_config.json", **settings)
    with pytest.raises(SetupError, match=message):
        Tokenizer(ModelFolder(tmp_path))
