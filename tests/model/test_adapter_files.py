"""Adapters as people save them, and those that are refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from elinvar import LLM, RequestError, SamplingParams, SetupError
from tests.support import adapters, tiny

PARAMS = SamplingParams(seed=0, max_tokens=6, logprobs=0)
PREFIX = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def assert_refused(llm, folder, words):
    with pytest.raises(SetupError, match=words):
        llm.load_lora_adapter("a", folder)
    assert "a" not in llm.adapters


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "of the type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "for the task 'SEQ_CLS'"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "replicated layers"),
        ({"lora_bias": True}, "lora_bias"),
        ({"arrow_config": {"top_k": 1}}, "arrow_config"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed its model's weights"),
        ({"init_lora_weights": {}}, "init_lora_weights"),
        ({"lora_alpha": None}, "needs numbers in lora_alpha"),
        ({"lora_alpha": float("nan")}, "needs numbers in lora_alpha"),
        ({"r": 0}, "the rank 0"),
        ({"r": 4}, r"shapes \(5, 76\).*gives the rank 4"),
        ({"rank_pattern": {"v_proj": 7}}, "v_proj.*gives the rank 7"),
        ({"rank_pattern": ["v_proj"]}, "rank_pattern that is not an object"),
        ({"alpha_pattern": {"(": 1}}, "broken pattern in alpha_pattern"),
        ({"alpha_pattern": {r"(?:.|..|.)*(?:.|..|.)*(?<=!)": 1}}, "too long to match"),
    ],
)
def test_a_config_that_is_not_supported(llm, tmp_path, changes, words):
    assert_refused(llm, adapters.write_tiny(tmp_path, tensors=adapters.tiny_tensors(), **changes), words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{PREFIX}.lora_B.weight": None}, "lacks lora_B for model.layers.0.self_attn.q_proj"),
        (
            {f"{PREFIX}.lora_A.weight": np.ones((5, 70))},
            r"another model \('owner/base'\).*\(120, 70\).*\(120, 76\)",
        ),
        ({f"{PREFIX}.lora_A.weight": np.full((5, 76), np.inf)}, "not finite"),
        ({f"{PREFIX.replace('.0.', '.2.')}.lora_A.weight": np.ones((5, 76))}, "another model.*layers.2"),
        ({f"{PREFIX}.lora_A.second.weight": np.ones((5, 76))}, "several for"),
        ({f"{PREFIX}.base_layer.bias": np.ones(120)}, "replaces a whole tensor.*bias"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((5, 9))}, "adapts an embedding"),
        ({"base_model.model.lm_head.weight": np.ones((tiny.TOKENS, 76))}, "lm_head.*modules_to_save"),
    ],
)
def test_tensors_that_do_not_fit(llm, tmp_path, changes, words):
    changed = adapters.tiny_tensors() | changes
    tensors = {name: each.astype(np.float32) for name, each in changed.items() if each is not None}
    assert_refused(
        llm, adapters.write_tiny(tmp_path, tensors=tensors, base_model_name_or_path="owner/base"), words
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda weights: weights.write_bytes(weights.read_bytes()[:-9]), "cut off"),
        (lambda weights: weights.write_bytes(b""), "cut off"),
        (lambda weights: weights.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda weights: weights.rename(weights.with_suffix(".bin")), "pickled"),
        (lambda weights: weights.with_name("adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda weights: weights.with_name("adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda weights: shutil.rmtree(weights.parent), "does not exist"),
    ],
)
def test_damaged_files(llm, tmp_path, damage, words):
    damage(adapters.write_tiny(tmp_path / "a") / "adapter_model.safetensors")
    assert_refused(llm, tmp_path / "a", words)


def test_an_adapter_is_known_by_its_content_alone(tiny_model, tmp_path):
    plain = adapters.write_tiny(tmp_path / "plain")
    head = load_file(tiny_model / "model.safetensors")["lm_head.weight"].astype(np.float32)
    tensors = {
        name.replace("model.layers", "model._orig_mod.layers"): each
        for name, each in adapters.tiny_tensors().items()
    }
    tensors |= {"base_model.model.lm_head.weight": head, "base_model.model.visual.x.lora_A.weight": head}
    same = adapters.write_tiny(tmp_path / "same", tensors=tensors, lora_dropout=0.1, unsloth_fixed=True)
    (same / "adapter_config.json").write_text((same / "adapter_config.json").read_text(), "utf-8-sig")
    scaled = adapters.write_tiny(tmp_path / "scaled", lora_alpha=9)
    llm = LLM(tiny_model, lora_modules=[f"plain={plain}", f" same = {same}", f"scaled={scaled}"])
    assert llm.adapters["plain"] == llm.adapters["same"] != llm.adapters["scaled"] != llm.fingerprint

    def cached_tokens(adapter, salt=None):
        params = SamplingParams(max_tokens=1, cache_salt=salt)
        return llm.generate([7] * 70, params, adapter=adapter)[0].num_cached_tokens

    assert [cached_tokens(name) for name in ("plain", "same", "scaled", None, None)] == [0, 64, 0, 0, 64]
    assert not cached_tokens(None, json.dumps(["", "", llm._client._catalog.names["plain"]]))
    llm.load_lora_adapter("plain", adapters.write_tiny(plain, seed=1), replace=True)
    assert [cached_tokens(name) for name in ("plain", "same")] == [0, 64]


def test_an_adapter_as_the_model_finds_its_base_and_brings_its_template(tiny_model, tmp_path, caplog):
    folder = adapters.write_tiny(tmp_path / "a", base_model_name_or_path=str(tiny_model))
    shutil.copy(tiny_model / "config.json", folder)
    named = LLM(tiny_model, lora_modules={"a": folder})
    llm = LLM(folder)
    assert llm.fingerprint == named.adapters["a"]
    assert (
        llm.generate("one", PARAMS)
        == named.generate("one", PARAMS, adapter="a")
        != named.generate("one", PARAMS)
    )
    assert not caplog.text

    tiny.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("one {{ messages[0].content }}")
    assert LLM(folder).chat([{"role": "user", "content": "two"}], PARAMS) == llm.generate("one two", PARAMS)

    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(SetupError, match="does not name its base"):
        LLM(folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/other-model")
    with pytest.raises(SetupError, match=r"base cannot be used.*/gone/other-model.*--lora-modules"):
        LLM(folder)
    LLM(tiny_model, lora_modules={"a": folder})
    assert "was trained on '/gone/other-model'" in caplog.text


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["a"], "NAME=FOLDER"),
        (["=b"], "name needs"),
        (["a=b", "a=c"], "twice"),
        ({"a\nb": "c"}, "name needs"),
    ],
)
def test_a_wrong_flag(tiny_model, given, words):
    with pytest.raises(SetupError, match=words):
        LLM(tiny_model, lora_modules=given)


def test_where_no_adapter_can_run(llm, tiny_model, tmp_path):
    given = {"lora_modules": {"a": adapters.write_tiny(tmp_path / "a")}}
    with pytest.raises(SetupError, match="LoRA adapters are not supported with --device cuda"):
        LLM(tiny_model, device="cuda", **given)
    with pytest.raises(SetupError, match="for models that generate"):
        LLM(tiny_model, task="embed", **given)
    with pytest.raises(RequestError, match="'b' is not loaded"):
        llm.generate("one", adapter="b")
    with pytest.raises(RequestError, match="a list of 2"):
        llm.generate(["one", "two"], adapter=[None])
