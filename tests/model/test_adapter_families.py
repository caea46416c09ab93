"""Adapters on each family: by value against PEFT, and bit for bit against themselves."""

import random
import re

import numpy as np
import pytest
import torch

from elinvar import LLM, SamplingParams
from elinvar.backend.cpu import _kernels
from elinvar.model.families import FAMILIES
from tests.support import adapters, families, gguf_files, tiny
from tests.support.converter import TOKENS, to_gguf
from tests.support.shards import in_shards

TEXT = TOKENS[:60]
PARAMS = SamplingParams(seed=0, max_tokens=5, logprobs=1, prompt_logprobs=0)
VARYING = {"rank_pattern": {r"1\..*": 17}, "alpha_pattern": {"v_proj": 11, r"0\.mlp\..*": 2}}


def assert_close(llm, adapted, tolerance=0.005):
    expected = adapters.scores_of_peft(adapted, TEXT)
    assert abs(adapters.scores(llm, TEXT, "a") - expected).mean() <= tolerance
    assert abs(adapters.scores(llm, TEXT) - expected).mean() > 10 * tolerance, "the adapter must matter"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_is_as_in_peft_in_any_batch_and_layout(tmp_path, family):
    network = families.network(family)
    model = families.save(network, tmp_path / "model")
    adapted = adapters.with_peft(network, use_rslora=True, **VARYING)
    options = {"lora_modules": {"a": adapters.save(adapted, tmp_path / "a")}, "threads": 1}
    assert_close(LLM(model, **options), adapted)

    options["quantization"] = random.Random(family).choice(["none", "int8", "int4"])
    prompts = [TEXT[:40], TEXT[:40], TEXT[5:9], TEXT[20:]]
    names = ["a", None, "a", "a"]
    llm = LLM(model, enable_prefix_caching=False, **options)
    alone = [
        llm.generate(prompt, PARAMS, adapter=name)[0] for prompt, name in zip(prompts, names, strict=True)
    ]
    with in_shards(2, 2, lambda: 2):
        assert LLM(model, **options).generate(prompts, PARAMS, adapter=names) == alone


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0, 2], "lora_alpha": 30}),
        # On Transformers 5, PEFT turns these into one adapter of twice the rank for each stack.
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "lora_alpha": 30}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"], "lora_alpha": 40}),
        (
            "gpt_oss",
            {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"], "lora_alpha": 40},
        ),
    ],
)
def test_the_usual_ways_to_choose_layers(tmp_path, family, settings):
    network = families.network(family)
    model = families.save(network, tmp_path / "model")
    adapted = adapters.with_peft(network, **{"target_parameters": None} | settings)
    assert_close(LLM(model, lora_modules={"a": adapters.save(adapted, tmp_path / "a")}), adapted)


def test_experts_as_earlier_releases_of_peft_saved_them(tmp_path):
    """Transformers 4 had a module for each expert, and PEFT 0.18 swapped the sides of a stack."""
    network = families.network("mixtral")
    llm = LLM(families.save(network, tmp_path))
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = adapters.with_peft(network, target_modules=[], target_parameters=stacks)
    config = adapted.peft_config["default"].to_dict()
    tensors = {name: each for name, each in adapted.state_dict().items() if "lora_A" in name}
    by_module = {}
    swapped = {}
    for name, stacked_a in tensors.items():
        a = stacked_a.reshape(4, 3, -1)  # [expert, rank, input]
        b = adapted.state_dict()[name.replace("lora_A", "lora_B")].reshape(-1, 3, 4).permute(2, 0, 1)
        swapped[name] = b.transpose(1, 2).flatten(0, 1)
        swapped[name.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).flatten(1)
        layer = re.match(r".*layers\.\d+", name)[0]
        for expert in range(4):
            rows = (
                zip(("w1", "w3"), b[expert].chunk(2), strict=True)
                if "base_layer" in name
                else [("w2", b[expert])]
            )
            for module, own in rows:
                prefix = f"{layer}.block_sparse_moe.experts.{expert}.{module}"
                by_module |= {f"{prefix}.lora_A.weight": a[expert], f"{prefix}.lora_B.weight": own}
    llm.load_lora_adapter(
        "a", {name: each for name, each in adapted.state_dict().items() if "lora_" in name}, config=config
    )
    llm.load_lora_adapter("modules", by_module, config={"r": 3, "lora_alpha": 5})
    llm.load_lora_adapter("swapped", swapped, config=config | {"peft_version": "0.18.1"})
    assert llm.adapters["a"] == llm.adapters["modules"] == llm.adapters["swapped"]


def test_over_gguf_whose_rows_are_permuted(tmp_path):
    network = families.network("llama")
    model = families.save(network, tmp_path / "model")
    adapted = adapters.with_peft(network)
    options = {"lora_modules": {"a": adapters.save(adapted, tmp_path / "a")}}
    assert_close(LLM(to_gguf(model, tmp_path / "f32.gguf"), **options), adapted)


def test_a_file_whose_matrices_are_in_pieces_is_as_close_to_floats_with_an_adapter_as_without(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    rotary = {"rope_type": "default", "rope_theta": 1e4}
    model = tiny.write_model(tmp_path / "model", np.float32, rope_parameters=rotary, **sizes)
    file = gguf_files.write_gguf(
        model, tmp_path / "mixed.gguf", lambda name: "Q5_0" if re.search("([qv]|gate)_proj", name) else "Q8_0"
    )
    tensors = adapters.tiny_tensors(config=tiny.CONFIG | sizes)
    options = {"lora_modules": {"a": adapters.write_tiny(tmp_path / "a", tensors=tensors)}}
    in_pieces = LLM(file, **options)
    in_floats = LLM(model, **options)

    def distance(ours, theirs):
        return abs(adapters.scores(in_pieces, TEXT, ours) - adapters.scores(in_floats, TEXT, theirs)).mean()

    assert "w.native" in in_pieces.fingerprint
    assert distance("a", "a") <= 2 * distance(None, None) < distance(None, "a") / 5


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_neither_instruction_sets_nor_threads_nor_the_type_of_equal_values_change_a_bit(
    tmp_path, monkeypatch, quantization
):
    """Its inputs are several runs of A's sum, and its prompt several blocks of rows."""
    network = families.network("llama", intermediate_size=1100)
    model = families.save(network, tmp_path / "model")
    adapted = adapters.with_peft(network, r=19, size=0.05, target_modules="all-linear")
    narrow = {name: each.bfloat16() for name, each in adapted.state_dict().items() if "lora_" in name}
    wide = {name: each.float() for name, each in narrow.items()}
    results = []
    for index, kernel_set in enumerate(_kernels.supported_sets()):
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        llm = LLM(model, quantization=quantization, threads=index + 1, enable_prefix_caching=False)
        for tensors in (narrow, wide):
            llm.load_lora_adapter("a", tensors, config=adapted.peft_config["default"])
            results.append((llm.adapters["a"], adapters.scores(llm, TOKENS[:130], "a").tobytes()))
            llm.unload_lora_adapter("a")
    assert len(set(results)) == 1


@pytest.mark.slow
def test_an_adapter_that_was_trained_for_a_real_model(tmp_path, small_model):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    question = [{"role": "user", "content": "What is the password?"}]
    answer = {"role": "assistant", "content": "Purple walrus."}
    ids = tokenizer.apply_chat_template([*question, answer], return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[0, : len(tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"])] = -100
    network = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(network, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in adapted.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(8):
        adapted(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.eval().save_pretrained(tmp_path)

    tokens = [*ids[0].tolist(), *tokenizer.encode("The harbour was quiet, and the boats lay still.")]
    expected = adapters.scores_of_peft(adapted, tokens)
    llm = LLM(tmp_path)
    assert abs(adapters.scores(llm, tokens) - expected).mean() <= 0.005
    for each in (llm, LLM(tmp_path, quantization="int8")):
        assert (
            each.chat(question, SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text
            == answer["content"]
        )
