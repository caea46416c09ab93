"""A model's files give the clean folder's answer, or a message that names the cause."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import CpuBackend
from tests.support import tiny

HELLO = [{"role": "user", "content": "Hello"}]
PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=1)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def shard(folder):
    weights = load_file(folder / "model.safetensors")
    owners = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(owners.values()):
        save_file({name: weights[name] for name in weights if owners[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    (folder / "model.safetensors").write_text("a stale file, which the index overrules")


def move_template(folder):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="stale")
    (folder / "chat_template.jinja").write_bytes(tiny.TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))


def name_templates(folder):
    templates = [{"name": "rag", "template": "other"}, {"name": "default", "template": tiny.TEMPLATE}]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=templates)


def reencode(folder):
    for path, encoding in zip(sorted(folder.glob("*.json")), ["utf-16", "utf-8-sig", "utf-16"], strict=True):
        path.write_bytes(path.read_text().encode(encoding))


def truncate_when_encoding(folder):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    tiny.edit_json(folder / "tokenizer.json", truncation=truncation)


@pytest.mark.parametrize("change", [shard, move_template, name_templates, reencode, truncate_when_encoding])
def test_other_forms_of_the_same_model(folder, tiny_llm, change):
    change(folder)
    llm = LLM(folder)
    assert (llm.fingerprint, llm.chat(HELLO, PARAMS)) == (tiny_llm.fingerprint, tiny_llm.chat(HELLO, PARAMS))


def test_tied_embeddings_load_with_or_without_a_stored_head(tmp_path):
    def store_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]

    plain = LLM(tiny.write_model(tmp_path / "plain", tie_word_embeddings=True))
    stored = LLM(tiny.write_model(tmp_path / "stored", edit=store_head, tie_word_embeddings=True))
    assert plain.chat(HELLO, PARAMS) == stored.chat(HELLO, PARAMS)


def test_the_fingerprint_follows_weights_settings_and_recipe(tmp_path, tiny_model, tiny_llm):
    def nudge(weights):
        weights["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1

    others = [
        LLM(tiny.write_model(tmp_path / "nudged", edit=nudge)),
        LLM(tiny.write_model(tmp_path / "theta", rope_theta=500)),
        LLM(tiny_model, quantization="int8"),
        LLM(tiny_model, kv_cache_dtype="int8"),
    ]
    assert len({llm.fingerprint for llm in (tiny_llm, *others)}) == 5


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def drop_tensor(path):
    save_file({name: data for name, data in load_file(path).items() if "1.mlp.up" not in name}, path)


def configure(**changes):
    return lambda path: tiny.edit_json(path, **changes)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (
            "model.safetensors",
            lambda path: path.write_text(LFS_POINTER),
            "model.safetensors is a Git LFS.*git lfs pull",
        ),
        ("tokenizer.json", lambda path: path.write_text(LFS_POINTER), "tokenizer.json is a Git LFS"),
        ("model.safetensors", cut, "model.safetensors is cut off.*again"),
        ("model.safetensors", lambda path: path.write_text(""), "model.safetensors is cut off"),
        ("model.safetensors", drop_tensor, "lack the tensor model.layers.1.mlp.up_proj.weight"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "pickled"),
        ("tokenizer.json", cut, "tokenizer.json is not a valid tokenizer"),
        ("config.json", cut, "config.json is not valid JSON"),
        ("config.json", lambda path: path.unlink(), "has no config.json"),
        (
            "config.json",
            lambda path: path.rename(path.with_name("adapter_config.json")),
            "the adapter .* needs numbers in r",
        ),
        (
            "model.safetensors",
            lambda path: path.rename(path.with_name("model-1-of-2.safetensors")),
            "index.json is missing",
        ),
        ("model.safetensors.index.json", configure(weight_map={"a": "../b"}), "outside the folder"),
        ("tokenizer.json", lambda path: path.unlink(), "has no tokenizer.json.*--tokenizer"),
        ("config.json", configure(model_type="mamba"), "'mamba'"),
        ("config.json", configure(hidden_size="76"), "hidden_size in config.json must be a whole number"),
        ("config.json", configure(intermediate_size=100), r"has shape \(101, 76\).*implies \(100, 76\)"),
        (
            "config.json",
            configure(rope_scaling={"type": "spiral"}),
            "'spiral' in config.json is not supported",
        ),
        ("config.json", configure(quantization_config={"quant_method": "hqq"}), "hqq.*--quantization"),
    ],
)
def test_damage_is_named(folder, file, damage, message):
    damage(folder / file)
    with pytest.raises(SetupError, match=message):
        LLM(folder)


def test_a_model_too_large_for_memory_is_refused_with_a_cure(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: 150_000)
    with pytest.raises(SetupError, match=r"is free; --quantization int8 needs"):
        LLM(tiny_model)


def test_the_template_and_its_date_can_be_given(tiny_model, tiny_llm, tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    (tmp_path / "mine.jinja").write_text(template, "utf-16")
    expected = tiny_llm.generate("31 Jan 2025: Hello", PARAMS)[0].prompt_token_ids
    for given in (template, str(tmp_path / "mine.jinja")):
        llm = LLM(tiny_model, chat_template=given, template_date="2025-01-31")
        assert llm.chat(HELLO, PARAMS)[0].prompt_token_ids == expected
    for options, message in (
        ({"chat_template": "absent.jinja"}, "neither"),
        ({"chat_template": "{% if"}, "line 1"),
        ({"template_date": "soon"}, "a date"),
    ):
        with pytest.raises(SetupError, match=message):
            LLM(tiny_model, **options)
