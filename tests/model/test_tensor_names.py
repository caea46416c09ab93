"""Every tensor of a checkpoint is used, knowingly left out, or refused by name."""

import json
import logging
import mmap
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from elinvar import LLM, SetupError
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint import quantized
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import load_model
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.layouts import check_layout
from tests.support.work import assert_linear

ONES = np.ones(76, np.float32)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def rewrite(folder, rename=lambda name: name, added=()):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {rename(name): data for name, data in weights.items()} | dict(added), folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._orig_mod.mlp."),
        lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        lambda name: f"language_model.{name}",
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_the_modules_around_a_model_do_not_matter(folder, tiny_llm, rename):
    rewrite(folder, rename)
    assert LLM(folder, threads=1).fingerprint == tiny_llm.fingerprint


def test_what_has_no_part_in_the_next_token_is_left_out(folder, tiny_llm):
    added = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": ONES,
        "model.layers.0.attn.bias": np.ones((4, 4), bool),
        "model.visual.blocks.0.norm1.weight": ONES,
        "vision_tower.vision_model.embeddings.position_ids": np.arange(4),
        "model.audio_tower.output_proj.bias": ONES,
        "mtp.norm.weight": ONES,
        "model.layers.2.enorm.weight": ONES,
        "v_head.summary.weight": ONES,
    }
    rewrite(folder, added=added)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert LLM(folder, threads=1).fingerprint == tiny_llm.fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.1.self_attn.o_proj.bias", "no use for: 'model.layers.1.self_attn.o_proj.bias'"),
        ("model.layers.2.input_layernorm.weight", "no use for: 'model.layers.2.input_layernorm.weight'"),
        ("lm_head.bias", "no use for: 'lm_head.bias'"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "adapter that is not merged.*lora_A.*merge"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", "adapter that is not merged"),
    ],
)
def test_any_other_tensor_is_refused(folder, name, message):
    rewrite(folder, added={name: ONES})
    with pytest.raises(SetupError, match=message):
        LLM(folder, threads=1)


def test_a_model_saved_inside_peft_is_not_called_incomplete(folder):
    rewrite(folder, lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."))
    with pytest.raises(SetupError, match="adapter that is not merged"):
        LLM(folder, threads=1)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_the_weights_is_mentioned(folder, caplog, name):
    (folder / name).write_text("{}")
    with caplog.at_level(logging.WARNING):
        LLM(folder, threads=1)
    assert caplog.text.count("adapter beside its weights, which is not applied") == 1


def test_safetensors_mxfp4_has_the_values_of_ggufs():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (5, 3, 16), np.uint8)
    scales = rng.integers(120, 130, (5, 3), np.uint8)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(5, 3, 32)
    expected = np.concatenate([sizes, -sizes])[nibbles] * 2.0 ** (scales[..., None] - 127.0)
    blocks = quantized.join_mxfp4(codes, scales)
    assert quantized.shape_of(blocks) == (5, 96)
    found = gguf.dequantize(np.ascontiguousarray(blocks).view(np.uint8), gguf.GGMLQuantizationType.MXFP4)
    assert (found == expected.reshape(5, 96)).all()


def write_experts(folder, experts, as_gguf):
    """One layer of many small experts, as shards of one expert each or as GGUF."""
    sizes = {
        "num_hidden_layers": 1,
        "intermediate_size": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    tiny.write_model(
        folder, np.float32, model_type="mixtral", num_local_experts=experts, num_experts_per_tok=2, **sizes
    )
    weights = load_file(folder / "model.safetensors")
    mlp = {name: weights.pop(name) for name in list(weights) if ".mlp." in name}
    weights["model.layers.0.mlp.gate.weight"] = np.ones((experts, 76), np.float32)
    shards = [
        {name.replace("mlp.", f"mlp.experts.{index}."): mlp[name] for name in mlp} for index in range(experts)
    ]
    if as_gguf:
        save_file(
            weights | {name: shard[name] for shard in shards for name in shard}, folder / "model.safetensors"
        )
        return write_gguf(folder, folder / "model.gguf")
    files = {f"{index}.safetensors": shard for index, shard in enumerate([weights, *shards])}
    for name, shard in files.items():
        save_file(shard, folder / name)
    index = {"weight_map": {tensor: name for name, shard in files.items() for tensor in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("as_gguf", [False, True])
def test_loading_is_linear_in_the_number_of_tensors(tmp_path, as_gguf):
    backend = CpuBackend(1)

    def prepare(experts):
        folder = locate(str(write_experts(tmp_path / str(experts), experts, as_gguf)))
        return lambda: load_model(folder, backend, None, lambda fraction: None)

    assert_linear(prepare, 16)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_pages_are_released_by_the_tensor_not_by_the_file(tmp_path, monkeypatch, as_gguf):
    released = []

    class Counting(mmap.mmap):
        def madvise(self, option, start=0, length=None):
            if option == mmap.MADV_DONTNEED:
                released.append(len(self) if length is None else length)

    folder = locate(str(write_experts(tmp_path, 50, as_gguf)))
    monkeypatch.setattr(mmap, "mmap", Counting)
    monkeypatch.setattr("elinvar.checkpoint.mapping._FAULT_BYTES", 1)
    load_model(folder, CpuBackend(1), None, lambda fraction: None)
    size = (tmp_path / "model.safetensors").stat().st_size + 50 * 3 * 4 * 76 * 4 * (not as_gguf)
    assert 0.9 * size < sum(released) < 1.1 * size


QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
ITS_TENSORS = {
    "{model.embed_tokens,lm_head}.weight": (151936, 2048),
    "model.norm.weight": (2048,),
    "model.layers.{0..47}.{input,post_attention}_layernorm.weight": (2048,),
    "model.layers.{0..47}.self_attn.{q,k}_norm.weight": (128,),
    "model.layers.{0..47}.self_attn.q_proj.weight": (4096, 2048),
    "model.layers.{0..47}.self_attn.{k,v}_proj.weight": (512, 2048),
    "model.layers.{0..47}.self_attn.o_proj.weight": (2048, 4096),
    "model.layers.{0..47}.mlp.gate.weight": (128, 2048),
    "model.layers.{0..47}.mlp.experts.{0..127}.{gate,up}_proj.weight": (768, 2048),
    "model.layers.{0..47}.mlp.experts.{0..127}.down_proj.weight": (2048, 768),
}


def test_a_layout_with_many_tensors():
    assert check_layout(QWEN3_30B_A3B, ITS_TENSORS).layer_parameters // 10**9 == 29
    with pytest.raises(SetupError, match=r"layers\.0\.self_attn\.q_proj\.weight .* implies \(2048, 2048\)"):
        check_layout(QWEN3_30B_A3B | {"num_attention_heads": 16}, ITS_TENSORS)
