"""A tiny random checkpoint of each family, made and saved by Transformers."""

import copy

import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny
from tests.support.configs import SIZES, TOKENS, all_configs, all_gguf_changes, all_gguf_folded

GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 20, "sliding_window": 37}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 70, "head_dim": 20},
    "ministral": {
        "sliding_window": 9,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 50},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "mlp_only_layers": [1],
    },
    "gemma": {"head_dim": 24},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi3": {
        "sliding_window": 90,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 100,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1, 1, 1.1, 1.2, 1.3, 2],
            "long_factor": [1, 2, 3, 5, 8, 13],
        },
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}


def _whole(family):
    settings = SIZES | TOKENS | FAMILIES[family]
    if family == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    elif family == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
    return settings


CONFIGS = {family: _whole(family) for family in FAMILIES} | all_configs()
_GEMMA3_IN_GGUF = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6}
GGUF_CHANGES = {
    "mistral": {"sliding_window": None},
    "ministral": None,  # The converter does not know it.
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3_text": _GEMMA3_IN_GGUF,
    "gemma3": _GEMMA3_IN_GGUF,
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 512},
} | all_gguf_changes()
GGUF_FOLDED = {"phi3"} | all_gguf_folded()


def network(family, **changes):
    """`changes` go to the text model's settings. A multimodal family gets its whole wrapper."""
    settings = copy.deepcopy(CONFIGS[family])
    settings.get("text_config", settings).update(copy.deepcopy(changes))
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    made = auto_class(config).from_config(config)
    # Norms, biases, gates and sinks start at values where a mistake in them would not show.
    stored = made.state_dict()
    buffers = [
        buffer for name, buffer in made.named_buffers() if name in stored and buffer.is_floating_point()
    ]
    for weights in (*made.parameters(), *buffers):
        weights.data += torch.randn_like(weights) * (0.1 if weights.ndim > 1 else 0.2)
    # Gemma 4 does not scale its scores. With norms near 1, it would attend far more sharply than others.
    for module in made.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data /= module.head_dim**0.5
    return made


def auto_class(config):
    is_wrapper = getattr(config, "text_config", None) is not None
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def save(made, folder, **options):
    made.save_pretrained(folder, **options)
    tiny.write_tokenizer(folder)
    return folder


def save_mxfp4(made, folder):
    """Saves gpt-oss with random experts in MXFP4. `made` gets the floats that Transformers makes of them."""
    tensors = made.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        floats = tensors.pop(name)
        experts, inputs, outputs = floats.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save(made, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def write_family(folder, family, **changes):
    return save(network(family, **changes), folder)
