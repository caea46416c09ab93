"""Folders whose only tokenizer is tekken.json, against Mistral's own library."""

import json
import random
import shutil
from importlib.resources import files

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from elinvar import LLM, RequestError, SamplingParams, SetupError
from elinvar.checkpoint.folder import ModelFolder
from elinvar.request.options import EngineOptions
from elinvar.text.detokenizer import decode
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text
from elinvar.tools.convert import convert_model
from tests.support import tiny

REAL = files("mistral_common") / "data" / "tekken_240911.json"
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]"]
SIZE = 600


def texts():
    rng = random.Random(0)
    odd = [
        "日本語",
        "ﬁ",
        "🙂",
        "\n",
        "\r\n",
        "\t",
        " ",
        "   ",
        "12",
        "e\u0301",
        "Việt",
        "हिन्दी",
        "aB",
        "/",
        "==",
    ]
    words = [*sample_text()[:9000].split(), *odd * 30]
    return [rng.choice(["", " "]).join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(1000)]


def tokenizer_in(folder):
    (folder / "config.json").write_text("{}")
    return Tokenizer(ModelFolder(folder))


@pytest.fixture(scope="module")
def small():
    """The start of a real vocabulary, in the later format, which lists its special tokens."""
    real = json.loads(REAL.read_bytes())
    config = {"version": "v13", "default_vocab_size": SIZE, "default_num_special_tokens": 10}
    special = [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIAL)]
    return {"config": real["config"] | config, "vocab": real["vocab"][:700], "special_tokens": special}


def assert_agrees(folder):
    ours, theirs = tokenizer_in(folder), Tekkenizer.from_file(folder / "tekken.json")
    assert ours.size == theirs.n_words
    assert ours.special_ids == theirs.special_ids
    assert ours.end_ids == {theirs.eos_id}
    for token in theirs.special_ids:
        assert ours.encode(theirs.id_to_piece(token), add_special_tokens=False) == [token]
    for text in texts():
        ids = theirs.encode(text, bos=True, eos=False)
        assert ours.encode(text) == ids, text
        assert decode(ours, ids, skip_special_tokens=True) == text


@pytest.mark.slow
def test_a_real_file_agrees_with_mistral_common(tmp_path):
    shutil.copy(REAL, tmp_path / "tekken.json")
    assert_agrees(tmp_path)


def test_so_does_one_that_lists_its_special_tokens(small, tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(small))
    assert_agrees(tmp_path)


@pytest.mark.slow
def test_it_serves_and_a_converted_model_carries_it(small, tmp_path):
    folder = tiny.write_model(tmp_path / "model", vocab_size=SIZE)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tekken.json").write_text(json.dumps(small))
    chat = [{"role": "user", "content": "Hi"}]
    params = SamplingParams(regex="[a-z ]{9}", seed=0)
    with pytest.raises(RequestError, match="--chat-template"):
        LLM(folder).chat(chat, params)

    (folder / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    convert_model(str(folder), tmp_path / "converted", EngineOptions())
    shutil.rmtree(folder)
    (output,) = LLM(tmp_path / "converted").chat(chat, params)
    assert list(output.prompt_token_ids) == [1, 3, 10 + ord("H"), 10 + ord("i"), 4]
    assert len(output.outputs[0].text) == 9


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.pop("config"), "config"),
        (lambda file: file.pop("special_tokens"), "special_tokens is missing"),
        (lambda file: file["vocab"].pop(300), "ranks"),
        (lambda file: file["vocab"][300].update(token_bytes="?"), "base64"),
        (lambda file: file["vocab"][300].update(token_bytes=file["vocab"][301]["token_bytes"]), "twice"),
        (lambda file: file["special_tokens"][5].update(rank=10), "default_num_special_tokens"),
    ],
)
def test_damage_is_named(small, tmp_path, damage, cause):
    file = json.loads(json.dumps(small))
    damage(file)
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    with pytest.raises(SetupError, match=rf"tekken\.json is not a valid tokenizer.*{cause}.*--tokenizer"):
        tokenizer_in(tmp_path)
