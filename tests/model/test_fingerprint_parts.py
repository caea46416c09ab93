"""Whatever decides an answer is in the fingerprint, and nothing else is."""

import json
import shutil

import pytest

from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.tensors import TensorFile
from elinvar.model.layers.weights import Weights
from elinvar.model.parallel import Shard
from elinvar.request.fingerprint import Fingerprint, differences
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from elinvar.worker.runner import LocalRunner, RunnerInfo
from tests.support import seeded, tiny

DATED = "{{ strftime_now('%d %b') }}" + tiny.TEMPLATE
PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=1)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)


def write(name, text):
    def change(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

    return change


def edit_tokenizer(change):
    def rewrite(folder):
        content = json.loads((folder / "tokenizer.json").read_text())
        change(content)
        (folder / "tokenizer.json").write_text(json.dumps(content, sort_keys=True))

    return rewrite


def as_older_versions_saved_it(content):
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    del content["model"]["ignore_merges"], content["model"]["dropout"], content["normalizer"]


def unchanged(folder):
    pass


@pytest.mark.parametrize(
    ("change", "options", "parts"),
    [
        (edit("config.json", eos_token_id=[2, 9]), {}, ["end tokens"]),
        (edit("generation_config.json", eos_token_id=9), {}, ["end tokens"]),
        (edit("tokenizer_config.json", eos_token="<|pad|>"), {}, ["end tokens"]),
        (edit("tokenizer_config.json", bos_token="<|pad|>"), {}, ["tokenizer"]),
        (edit("tokenizer.json", normalizer={"type": "Lowercase"}), {}, ["tokenizer"]),
        (edit_tokenizer(lambda content: content["model"]["merges"].pop()), {}, ["tokenizer"]),
        (edit_tokenizer(lambda content: content["pre_tokenizer"].update(use_regex=False)), {}, ["tokenizer"]),
        (edit_tokenizer(lambda content: content["added_tokens"][0].update(special=False)), {}, ["tokenizer"]),
        (write("chat_template.jinja", " " + tiny.TEMPLATE), {}, ["chat template"]),
        (write("additional_chat_templates/tool_use.jinja", tiny.TEMPLATE), {}, ["chat template"]),
        (unchanged, {"chat_template": "{{ messages }}"}, ["chat template"]),
        (unchanged, {"allow_empty": True}, ["defaults"]),
        (edit("generation_config.json", top_k=3), {"generation_config": True}, ["defaults"]),
        (unchanged, {"quantization": "int8"}, ["model or recipe"]),
        # None of these changes an answer.
        (edit_tokenizer(as_older_versions_saved_it), {}, []),
        (edit("generation_config.json", eos_token_id=[2], top_k=3), {}, []),
        (edit("tokenizer_config.json", pad_token="<|pad|>", model_max_length=5), {}, []),
        (write("chat_template.jinja", tiny.TEMPLATE + "\r\n"), {}, []),
        (write("chat_template.jinja", "{{ unused }}"), {"chat_template": tiny.TEMPLATE}, []),
        (unchanged, {"template_date": "2025-01-31", "generation_config": True, "threads": 1}, []),
    ],
)
def test_a_change_shows_in_its_own_part(folder, tiny_llm, change, options, parts):
    change(folder)
    fingerprint = LLM(folder, **options).fingerprint
    assert differences(fingerprint, tiny_llm.fingerprint) == parts
    assert (fingerprint != tiny_llm.fingerprint) == bool(parts)


def test_the_date_and_the_special_tokens_that_a_template_sees_are_named(folder):
    def fingerprint(**options):
        return LLM(folder, chat_template=DATED + "{{ pad_token }}", **options).fingerprint

    today = fingerprint()
    pinned = fingerprint(template_date="2025-01-31")
    assert today.endswith("-date.today") and pinned.endswith("-date.2025-01-31")
    assert str(Fingerprint.parse(pinned)) == pinned
    assert differences(pinned, fingerprint(template_date="2025-01-31T12:00")) == ["chat template"]
    tiny.edit_json(folder / "tokenizer_config.json", pad_token="<|pad|>")
    assert differences(today, fingerprint()) == ["chat template"]


@pytest.mark.parametrize("tensor", ["model.norm.weight", "model.layers.1.mlp.down_proj.weight"])
def test_a_converted_files_header_does_not_vouch_for_its_bytes(tiny_model, tmp_path, tensor):
    convert_model(str(tiny_model), tmp_path, EngineOptions(quantization="int8"))
    before = LLM(tmp_path).fingerprint
    path = tmp_path / "elinvar.safetensors"
    data = bytearray(path.read_bytes())
    data[data.index(TensorFile(path).tensor(tensor).tobytes())] ^= 1
    path.write_bytes(data)
    assert differences(before, LLM(tmp_path).fingerprint) == ["served weights"]


def test_another_policy_of_formats_is_named_and_leaves_converted_models_alone(tmp_path, monkeypatch):
    source = tiny.write_model(tmp_path / "source", num_hidden_layers=8)
    convert_model(str(source), tmp_path / "converted", EngineOptions(quantization="int4"))
    before = LLM(source, quantization="int4")
    monkeypatch.setattr(Weights, "_with_at_least", lambda self, bits: self.quantization)
    assert differences(before.fingerprint, LLM(source, quantization="int4").fingerprint) == ["served weights"]
    converted = LLM(tmp_path / "converted")
    assert converted.fingerprint == before.fingerprint
    assert converted.generate("one", PARAMS) == before.generate("one", PARAMS)


def shard_info(model, shard, quantization="int4"):
    options = EngineOptions(threads=1, quantization=quantization)
    return LocalRunner(ModelFolder(model), options, lambda done: None, shard).info()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "gpt2"])
def test_the_served_weights_have_one_digest_in_every_layout(tmp_path, family):
    model = seeded.write_checkpoint(tmp_path, family)
    shards = [shard_info(model, Shard(rank, 2, stage, 2)) for rank in range(2) for stage in range(2)]
    assert RunnerInfo.of_shards(shards).served_digests == shard_info(model, Shard()).served_digests


def test_shards_with_different_configs_are_refused(tiny_model, folder):
    tiny.edit_json(folder / "config.json", rope_theta=500)
    shards = [shard_info(model, Shard(0, 1, stage, 2)) for stage, model in enumerate([tiny_model, folder])]
    with pytest.raises(SetupError, match="give every machine the same files"):
        RunnerInfo.of_shards(shards)
