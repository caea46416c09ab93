"""Real vocabularies in GGUF give the tokens that llama.cpp's own tests expect of them."""

import pytest

from benchmarks.peers.llama_cpp_source import source_folder
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.gguf import vocabulary
from elinvar.checkpoint.gguf.layout import LayoutReader
from elinvar.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

NAMES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
SEPARATOR = "\n__ggml_vocab_test__\n"


def vocabulary_file(name, suffix=""):
    return source_folder() / f"models/ggml-vocab-{name}.gguf{suffix}"


def read_tokenizer(name, folder, changes):
    with vocabulary_file(name).open("rb") as file:
        values, _ = LayoutReader(vocabulary_file(name), file).read()
    for file_name, text in (vocabulary.tokenizer_files(values | changes) | {"config.json": "{}"}).items():
        (folder / file_name).write_text(text)
    return Tokenizer(ModelFolder(folder))


@pytest.mark.parametrize("name", NAMES)
def test_a_real_vocabulary(tmp_path, name):
    # llama.cpp composes no accents unless a file asks for it.
    tokenizer = read_tokenizer(name, tmp_path, {"tokenizer.ggml.normalizer.nfc": False})
    texts = vocabulary_file(name, ".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = vocabulary_file(name, ".out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text


def test_qwen_composes_accents_as_its_own_tokenizer_does(tmp_path):
    tokenizer = read_tokenizer("qwen35", tmp_path, {})
    assert tokenizer.encode("re\u0301sume\u0301") == tokenizer.encode("résumé")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("pixtral", ["I", "'m", "Ġi", "Phone", "Ġ", "1", "2", "3", "4"]),
        ("gpt-4o", ["I'm", "Ġi", "Phone", "Ġ", "123", "4"]),
        ("dbrx", ["I", "'m", "ĠiPhone", "Ġ", "123", "4"]),
        ("smaug-bpe", ["I", "'m", "ĠiPhone", "Ġ", "123", "4"]),
        ("deepseek-v3", ["I", "'m", "ĠiPhone", "Ġ", "123", "4"]),
    ],
)
def test_splitters_that_have_no_vocabulary_there(pre, words):
    found = vocabulary.SPLITTERS[pre].pre_tokenizer().pre_tokenize_str("I'm iPhone 1234")
    assert [word for word, _ in found] == words


def test_a_file_that_names_no_splitter_gets_a_warning(tmp_path, caplog):
    read_tokenizer("gpt-2", tmp_path, {"tokenizer.ggml.pre": None})
    assert "does not say how its tokenizer splits text" in caplog.text
