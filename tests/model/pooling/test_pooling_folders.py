"""sentence-transformers' files: what they say is obeyed, or refused by name."""

import json
import pickle
import shutil

import numpy as np
import pytest

from elinvar import LLM, RequestError, SetupError
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import ModelFolder
from elinvar.model.loading.loader import load_model, read_model, weight_bytes
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.support import encoders, tiny
from tests.support.encoders import HIDDEN, NORMALIZE, dense, layer_norm, pooling
from tests.support.references import QUERY, TEXTS, assert_close, cross_encoder, scores, sentence_transformer

MEAN = pooling("mean")
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "query: ", "document": "passage: "}, "default_prompt_name": "document"}
OLD_FLAGS = {f"pooling_mode_{name}": True for name in ("lasttoken", "mean_tokens", "max_tokens", "cls_token")}
EVERYTHING = [MEAN, dense(HIDDEN, 50, bias=False), layer_norm(50), dense(50, 33, "Identity"), NORMALIZE]
PIPELINES = {
    "every mode": ([pooling(MODES[::-1])], None),
    "old flags": ([("Pooling", {"word_embedding_dimension": HIDDEN} | OLD_FLAGS, {})], None),
    "prompts": ([MEAN, NORMALIZE], PROMPTS),
    "prompts left out": ([pooling(MODES[1:], include_prompt=False)], PROMPTS),
    "dense layers": (EVERYTHING, None),
    "activations": ([MEAN, *(dense(HIDDEN, HIDDEN, name) for name in ("GELU", "SiLU", "ReLU"))], None),
    "residuals": ([MEAN, dense(HIDDEN, 9, use_residual=True), dense(9, 9, use_residual=True)], None),
    "normalized before a layer": ([MEAN, NORMALIZE, ("Dropout", {}, {}), dense(HIDDEN, 7)], None),
    "truncated": ([MEAN, NORMALIZE], {"truncate_dim": 20}),
}


def embed(folder, **options):
    return LLM(folder, threads=1, **options).embed(TEXTS, progress=False)


def edit_modules(folder, edit):
    modules = json.loads((folder / "modules.json").read_text())
    edit(modules)
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize("name", PIPELINES)
def test_modules_are_obeyed(tmp_path, name):
    encoders.write_embedder(tmp_path, "bert", *PIPELINES[name])
    assert_close(embed(tmp_path), sentence_transformer(tmp_path).encode(TEXTS), 1e-4)


def test_a_folder_as_it_is_saved_today_gives_the_same_bits(tmp_path):
    old = encoders.write_embedder(tmp_path / "old", "gemma3_text", EVERYTHING, PROMPTS)
    sentence_transformer(old).save(str(tmp_path / "new"), create_model_card=False)
    assert np.array_equal(embed(tmp_path / "new"), embed(old))


def test_a_reranker_as_it_is_saved_today_gives_the_same_bits(tmp_path):
    import torch

    old = encoders.write_reranker(tmp_path / "old")
    cross_encoder(old, activation_fn=torch.nn.Identity()).save(str(tmp_path / "new"), create_model_card=False)
    assert np.array_equal(scores(LLM(tmp_path / "new")), scores(LLM(old), raw_scores=True))


def test_a_reranker_may_be_made_of_modules(tmp_path):
    modules = [pooling("cls"), layer_norm(HIDDEN), dense(HIDDEN, 1, "Identity", module_output_name="scores")]
    encoders.write_embedder(tmp_path, "modernbert", modules, {"model_type": "CrossEncoder"})
    theirs = cross_encoder(tmp_path).predict([(QUERY, text) for text in TEXTS])
    assert_close(scores(LLM(tmp_path, threads=1)), theirs, 2e-5)


def test_texts_are_lowered_and_cut_as_the_module_says(tmp_path):
    encoders.write_backbone(tmp_path, "gemma3_text")
    encoders.write_modules(tmp_path, [MEAN], do_lower_case=True, max_seq_length=20)
    ours = LLM(tmp_path, threads=1).embed(TEXTS, truncate=True)
    assert_close(ours, sentence_transformer(tmp_path).encode(TEXTS), 1e-4)


def test_the_model_may_be_in_a_subfolder(tmp_path):
    expected = embed(encoders.write_embedder(tmp_path / "flat", modules=EVERYTHING))
    nested = encoders.nest(tmp_path / "flat")
    assert np.array_equal(embed(nested), expected)
    assert_close(expected, sentence_transformer(nested).encode(TEXTS), 1e-4)


@pytest.mark.parametrize(
    ("module", "tokenizer", "asked", "limit"),
    [
        ({"max_seq_length": 100}, 200, None, 100),
        ({"max_seq_length": 200}, 100, None, 200),
        ({"max_seq_length": None}, 200, None, 200),
        ({"max_seq_length": None}, 10**30, None, 318),
        ({"max_seq_length": None}, None, None, 318),
        ({"max_seq_length": 320}, 200, None, 318),
        ({"tokenizer_args": {"model_max_length": 50}}, 200, None, 50),
        ({"max_seq_length": 100}, 200, 30, 30),
        ({"max_seq_length": 100}, 200, 318, 318),
    ],
)
def test_the_length_limit(tmp_path, module, tokenizer, asked, limit):
    encoders.write_modules(encoders.write_backbone(tmp_path, "mpnet"), [MEAN], **module)
    tiny.edit_json(tmp_path / "tokenizer_config.json", model_max_length=tokenizer)
    llm = LLM(tmp_path, max_model_len=asked, threads=1)
    assert llm.embed([5] * limit).shape == (HIDDEN,)
    with pytest.raises(RequestError, match=f"{limit + 1}.*{limit}"):
        llm.embed([5] * (limit + 1))


def test_the_limit_cannot_be_raised_past_the_positions(tmp_path):
    with pytest.raises(SetupError, match="319, but the model's limit is 318"):
        LLM(encoders.write_embedder(tmp_path, "mpnet"), max_model_len=319)


def test_every_setting_is_in_the_fingerprint_and_nothing_stray_is(tmp_path):
    def fingerprint(file, **changes):
        folder = encoders.write_embedder(tmp_path / "model", modules=EVERYTHING, pipeline=PROMPTS)
        tiny.edit_json(folder / file, **changes)
        found = LLM(folder, threads=1).fingerprint
        shutil.rmtree(folder)
        return found

    usual = fingerprint("config.json")
    assert fingerprint("config.json", eos_token_id=7) == usual
    assert fingerprint("generation_config.json", temperature=0.5) == usual
    assert fingerprint("tokenizer_config.json", chat_template="{{ strftime_now('%Y') }}") == usual
    changed = [
        fingerprint("1_Pooling/config.json", pooling_mode="max"),
        fingerprint("1_Pooling/config.json", include_prompt=False),
        fingerprint("2_Dense/config.json", activation_function="torch.nn.ReLU"),
        fingerprint("sentence_bert_config.json", max_seq_length=99),
        fingerprint("sentence_bert_config.json", do_lower_case=True),
        fingerprint("config_sentence_transformers.json", default_prompt_name="query"),
        fingerprint("config_sentence_transformers.json", prompts={"query": "query: ", "document": ""}),
        fingerprint("config_sentence_transformers.json", truncate_dim=8),
    ]
    assert len({usual, *changed}) == 1 + len(changed)


def test_the_snapshot_outlives_the_files(tmp_path):
    folder = ModelFolder(encoders.nest(encoders.write_embedder(tmp_path / "m", modules=EVERYTHING)))
    expected = read_model(folder)
    shutil.rmtree(folder.root)
    found = read_model(pickle.loads(pickle.dumps(folder)))
    assert (found.describe(), found.settings) == (expected.describe(), expected.settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_give_the_same_fingerprint(tmp_path, encoding):
    expected = LLM(encoders.write_embedder(tmp_path, modules=EVERYTHING, pipeline=PROMPTS)).fingerprint
    for file in tmp_path.rglob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2)
        file.write_text(text, encoding=encoding, newline="\r\n")
    assert LLM(tmp_path).fingerprint == expected


CONVERTED = {
    "embedder": (lambda folder: encoders.write_embedder(folder, "mpnet", EVERYTHING, PROMPTS), None),
    "in a subfolder": (
        lambda folder: encoders.nest(encoders.write_embedder(folder, "bert", EVERYTHING)),
        None,
    ),
    "reranker": (encoders.write_reranker, None),
    "reranker as an embedder": (encoders.write_reranker, "embed"),
    "causal reranker": (lambda f: encoders.write_causal_reranker(f, max_position_embeddings=1024), "rerank"),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_keeps_its_task_and_its_bits(tmp_path, name):
    write, task = CONVERTED[name]
    source = write(tmp_path / "source")
    tiny.edit_json(ModelFolder(source).file("tokenizer_config.json"), model_max_length=1024)
    original = LLM(source, task=task, quantization="int8", threads=1)
    convert_model(str(source), tmp_path / "out", EngineOptions(quantization="int8", task=task, threads=1))
    shutil.rmtree(source)
    converted = LLM(tmp_path / "out", threads=1)
    assert converted.fingerprint == original.fingerprint
    results = scores if name.endswith("reranker") else lambda llm: llm.embed(TEXTS)
    assert np.array_equal(results(converted), results(original))
    with pytest.raises(SetupError, match="was converted for --task"):
        LLM(tmp_path / "out", task="generate")


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_model_s_size_is_known_before_it_is_loaded(tmp_path, quantization):
    folder = ModelFolder(encoders.write_embedder(tmp_path, modules=[MEAN, dense(HIDDEN, 512)]))
    loaded = load_model(folder, CpuBackend(1), quantization, lambda done: None)
    held = sum(matrix.data.nbytes for matrix in loaded.weights.matrices.values())
    assert weight_bytes(folder, loaded.decoder, quantization, False) == pytest.approx(held, rel=0.2)


TRANSFORMER = "sentence_bert_config.json"
PIPELINE = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode 'median' in .*1_Pooling"),
        ("1_Pooling/config.json", {"pooling_mode": []}, r"pooling_mode \[\]"),
        ("1_Pooling/config.json", {"pooling_mode": "cls", "include_prompt": False}, "include_prompt false"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "activation_function 'Mish'"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation_function 'mine.Tanh'"),
        ("2_Dense/config.json", {"in_features": 65}, "is 65, but the module before gives 64"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("4_Dense/config.json", {"bias": False}, "no use for: 'pooling.2.linear.bias'"),
        (TRANSFORMER, {"max_seq_length": "long"}, "max_seq_length in .* must be a whole number"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        (TRANSFORMER, {"query_length": 32}, "query_length"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "'num_hidden_layers' of config_args"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 9}}}, "'text' of processing_kwargs"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, 'the modality "message"'),
        (
            TRANSFORMER,
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        (PIPELINE, {"model_type": "SparseEncoder"}, "model_type 'SparseEncoder'"),
        (PIPELINE, {"model_type": "CrossEncoder"}, "must end in one score"),
        (PIPELINE, {"default_prompt_name": "title"}, "default_prompt_name 'title'"),
        (PIPELINE, {"prompts": {"query": 3}}, "must be texts"),
        (PIPELINE, {"truncate_dim": 0}, "truncate_dim"),
    ],
)
def test_a_setting_that_is_not_served_is_refused_by_name(tmp_path, file, changes, message):
    encoders.write_embedder(tmp_path, modules=EVERYTHING, pipeline=PROMPTS)
    tiny.edit_json(tmp_path / file, **changes)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda modules: modules[0].update(type="sentence_transformers.models.Router"), "models.Router"),
        (lambda modules: modules[2].update(type="pylate.models.Dense"), "pylate.models.Dense"),
        (lambda modules: modules[1].update(path="../1_Pooling"), "not a subfolder"),
        (lambda modules: modules[1].update(path="absent"), "lacks a subfolder 'absent'"),
        (lambda modules: modules[1].pop("path"), 'must have a "type" and a "path"'),
        (lambda modules: modules.pop(0), "must be a Transformer"),
        (lambda modules: modules.pop(1), "Dense module .* in its place"),
        (lambda modules: modules.clear(), "a JSON list of modules"),
    ],
)
def test_a_list_of_modules_that_is_not_served_is_refused_by_name(tmp_path, edit, message):
    edit_modules(encoders.write_embedder(tmp_path, modules=EVERYTHING), edit)
    with pytest.raises(SetupError, match=message):
        LLM(tmp_path)


def test_a_causal_model_is_pooled_only_by_its_last_token(tmp_path):
    with pytest.raises(SetupError, match="pools by mean; a causal model is served only with lasttoken"):
        LLM(encoders.write_embedder(tmp_path, "qwen3", [MEAN]))


def test_a_pickled_dense_layer_is_never_loaded(tmp_path):
    encoders.write_embedder(tmp_path, modules=EVERYTHING)
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(SetupError, match=r"2_Dense/model\.safetensors is missing; pickled"):
        LLM(tmp_path)
