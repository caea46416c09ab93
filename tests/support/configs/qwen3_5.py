"""Qwen3.5 and Qwen3-Next. Each ends in another kind of layer, and has more value heads than key heads."""

from tests.support.configs import SIZES, TOKENS

HYBRID = (
    SIZES
    | TOKENS
    | {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.375},
    }
)
EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
ATTENDING_LAST = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 96}

CONFIGS = {
    "qwen3_5_text": HYBRID,
    "qwen3_5": {
        "text_config": HYBRID | ATTENDING_LAST | {"linear_num_value_heads": 3, "tie_word_embeddings": True},
        "vision_config": VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"linear_key_head_dim": 16, "linear_conv_kernel_dim": 3},
    "qwen3_5_moe": {"text_config": HYBRID | EXPERTS | ATTENDING_LAST, "vision_config": VISION},
    "qwen3_next": HYBRID | EXPERTS | {"mlp_only_layers": [1]},
}
GGUF_FOLDED = set(CONFIGS)
# The converter knows no dense layer in Qwen3-Next.
GGUF_CHANGES = {"qwen3_next": {"mlp_only_layers": []}}
