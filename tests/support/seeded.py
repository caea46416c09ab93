"""A small checkpoint of each family, with the same bytes on every machine.

The weights come from NumPy and the tensor names are written out here, so that the golden digests
depend on no version of PyTorch or Transformers.
"""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny
from tests.support.layouts import expand
from tests.support.seeded_layouts import LAYOUTS

# From eight layers on, int4 keeps some matrices at 8 bits.
LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 8, 64, 96, 4, 2, 16
EXPERTS, EXPERT_INNER = 4, 32
SIZES = {
    "vocab_size": tiny.TOKENS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": tiny.END,
}
GEMMA3 = {
    "query_pre_attn_scalar": 20,
    "sliding_window": 37,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 5000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SETTINGS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 20000.0,
            "factor": 8.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral": {"sliding_window": 70},
    "ministral": {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"] * 4},
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 5},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": EXPERT_INNER,
        "mlp_only_layers": [1],
    },
    "gemma": {},
    "gemma2": {"sliding_window": 64, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi3": {
        "sliding_window": 90,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 1024,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1.1, 1.3, 2], "long_factor": [1, 2, 5, 13]},
    },
    "smollm3": {"tie_word_embeddings": True},
    "gpt2": {
        "n_embd": HIDDEN,
        "n_inner": INNER,
        "n_head": HEADS,
        "n_layer": LAYERS,
        "n_positions": 512,
        "scale_attn_by_inverse_layer_idx": True,
    },
}
FAMILIES = [*SETTINGS, *LAYOUTS]


def write_checkpoint(folder, family, dtype=ml_dtypes.bfloat16, **changes):
    if family in LAYOUTS:
        return _write_layout(folder, LAYOUTS[family], dtype, changes)
    config = {"model_type": family} | SIZES | SETTINGS[family] | changes
    shapes = _gpt2_shapes() if family == "gpt2" else _llama_shapes(family, config)
    if family == "gemma3":
        config = {"model_type": family, "text_config": config}
        shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}

    generator = np.random.Generator(np.random.PCG64(0))
    weights = {}
    for name, shape in sorted(shapes.items()):
        values = _uniform(generator, shape)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        if is_norm and not family.startswith("gemma"):
            values += 1
        weights[name] = values.astype(dtype)
    return _save(folder, config, weights)


def _write_layout(folder, layout, dtype, changes):
    shapes = {name: shape for pattern, shape in layout.tensors.items() for name in expand(pattern)}
    generator = np.random.Generator(np.random.PCG64(0))
    weights = {name: _tensor(generator, name, shape, dtype) for name, shape in sorted(shapes.items())}
    return _save(folder, layout.config | changes, weights)


def _tensor(generator, name, shape, dtype):
    if name.endswith("_proj_blocks"):
        return generator.integers(0, 256, shape).astype(np.uint8)
    if name.endswith("_proj_scales"):
        return generator.integers(120, 124, shape).astype(np.uint8)  # MXFP4's powers of two, 2**-7 to 2**-4.
    values = _uniform(generator, shape)
    if name.endswith("A_log"):
        values = 8 * values - 3  # Some heads forget within a few tokens, and others after hundreds.
    elif len(shape) == 1 and name.endswith((".weight", "scale", "scalar")):
        values += 1
    return values.astype(dtype)


def _uniform(generator, shape):
    return generator.integers(-1024, 1024, shape).astype(np.float32) / np.float32(4096)


def _save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder


def _llama_shapes(family, config):
    shapes = {"model.embed_tokens.weight": (tiny.TOKENS, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config.get("tie_word_embeddings", family.startswith("gemma")):
        shapes["lm_head.weight"] = (tiny.TOKENS, HIDDEN)
    for layer in range(LAYERS):
        modules = _norms(family) | _attention(family) | _mlp(family, layer)
        for module, shape in modules.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if _has_bias(family, config, module):
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    return shapes


def _has_bias(family, config, module):
    if family == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return module.endswith("_proj") and config.get("mlp_bias" if "mlp" in module else "attention_bias")


def _norms(family):
    norms = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    if family.startswith(("gemma2", "gemma3")):
        norms |= {"pre_feedforward_layernorm": (HIDDEN,), "post_feedforward_layernorm": (HIDDEN,)}
    if family.startswith(("qwen3", "gemma3")):
        norms |= {"self_attn.q_norm": (HEAD_DIM,), "self_attn.k_norm": (HEAD_DIM,)}
    return norms


def _attention(family):
    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    rows = {"qkv": queries + 2 * keys} if family == "phi3" else {"q": queries, "k": keys, "v": keys}
    inputs = {f"self_attn.{name}_proj": (count, HIDDEN) for name, count in rows.items()}
    return inputs | {"self_attn.o_proj": (HIDDEN, queries)}


def _mlp(family, layer):
    if family == "phi3":
        return {"mlp.gate_up_proj": (2 * INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    if family == "mixtral":
        return _experts("block_sparse_moe", INNER, ("w1", "w3", "w2"))
    names = ("gate_proj", "up_proj", "down_proj")
    if family == "qwen3_moe" and layer != 1:
        return _experts("mlp", EXPERT_INNER, names)
    return _gated("mlp", INNER, names)


def _experts(module, inner, names):
    shapes = {f"{module}.gate": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= _gated(f"{module}.experts.{expert}", inner, names)
    return shapes


def _gated(module, inner, names):
    gate, up, down = (f"{module}.{name}" for name in names)
    return {gate: (inner, HIDDEN), up: (inner, HIDDEN), down: (HIDDEN, inner)}


def _gpt2_shapes():
    # Its matrices are [inputs, outputs].
    layer = {
        "ln_1": (HIDDEN,),
        "attn.c_attn": (HIDDEN, 3 * HIDDEN),
        "attn.c_proj": (HIDDEN, HIDDEN),
        "ln_2": (HIDDEN,),
        "mlp.c_fc": (HIDDEN, INNER),
        "mlp.c_proj": (INNER, HIDDEN),
    }
    modules = {f"h.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes = {"wte.weight": (tiny.TOKENS, HIDDEN), "wpe.weight": (512, HIDDEN)}
    for module, shape in (modules | {"ln_f": (HIDDEN,)}).items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}
    return shapes
