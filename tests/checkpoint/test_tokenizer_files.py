"""Tokenizers that are not kept as tokenizer.json."""

import random
import shutil

import pytest
import transformers
from huggingface_hub import hf_hub_download

from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint import tokenizer_files
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.text.detokenizer import decode
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text
from tests.support import spm, tiny


def texts():
    rng, words = (
        random.Random(0),
        [*sample_text()[:9000].split(), "日本語", "ﬁ", "🙂", "\n", "\t", " ", "   ", "12"],
    )
    return [" ".join(rng.choices(words[-rng.choice([12, 900]) :], k=rng.randint(1, 12))) for _ in range(300)]


def tokenizer_in(folder):
    (folder / "config.json").write_text("{}")
    return Tokenizer(ModelFolder(folder))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": ["日本", "\n"]},
        {"split_digits": True, "allow_whitespace_only_pieces": True},
        {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=["Llama", "Gemma", "digits", "unigram"],
)
def test_a_lone_model_agrees_with_sentencepiece(tmp_path, options):
    processor = spm.train(tmp_path, **options)
    tokenizer = tokenizer_in(tmp_path)
    for text in texts():
        ids = processor.encode(text, add_bos=True)
        assert tokenizer.encode(text) == ids, text
        assert decode(tokenizer, ids, skip_special_tokens=True) == processor.decode(ids)
    assert tokenizer.end_ids == {processor.eos_id()}


def test_it_is_converted_once_with_its_added_tokens_and_serves(tmp_path, monkeypatch):
    tiny.write_model(tmp_path, vocab_size=601)
    (tmp_path / "tokenizer.json").unlink()
    spm.train(tmp_path)
    added = {"600": {"content": "<|end|>", "special": True}}
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, bos_token="<s>")
    assert Tokenizer(locate(str(tmp_path))).encode("<|end|>") == [1, 600]
    monkeypatch.setattr(tokenizer_files, "_from_sentencepiece", None)
    (output,) = LLM(tmp_path).chat([{"role": "user", "content": "Hi"}], SamplingParams(regex="[a-z ]{9}"))
    assert len(output.outputs[0].text) == 9


def test_a_vocabulary_with_merges(tmp_path):
    source = locate("openai-community/gpt2")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), tmp_path)
    ours, theirs = tokenizer_in(tmp_path), transformers.AutoTokenizer.from_pretrained(source.path)
    assert all(
        ours.encode(text + "<|endoftext|>") == theirs.encode(text + "<|endoftext|>") for text in texts()
    )


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n"])
def test_another_kind_of_file_is_named(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(SetupError, match=r"tokenizer\.model is not a valid tokenizer.*--tokenizer"):
        tokenizer_in(tmp_path)
