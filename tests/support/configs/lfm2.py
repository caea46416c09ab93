"""LFM2 and LFM3."""

from tests.support.configs import SIZES, TOKENS

HYBRID = SIZES | TOKENS | {"layer_types": ["conv", "full_attention", "conv"]}
LFM2 = HYBRID | {"intermediate_size": 200, "block_ffn_dim_multiplier": 1.1, "block_multiple_of": 32}
LFM3 = HYBRID | {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "sliding_attention", "conv"],
    "head_dim": 24,
    "sliding_window": 37,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

CONFIGS = {
    "lfm2": LFM2 | {"conv_bias": True},
    "lfm2_moe": HYBRID
    | {
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "routed_scaling_factor": 1.5,
    },
    "lfm2_vl": {
        "text_config": LFM2
        | {"layer_types": ["conv", "conv", "full_attention"], "architectures": ["Lfm2ForCausalLM"]},
        "vision_config": VISION,
        "projector_hidden_size": 8,
    },
    "lfm3": LFM3,
    "lfm3_vl": {
        "text_config": LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False},
        "vision_config": VISION | {"num_key_value_heads": 1},
        "projector_hidden_size": 8,
    },
}
# The converter fails on a convolution's bias, and does not record the factor.
GGUF_CHANGES = {"lfm2": {"conv_bias": False}, "lfm2_moe": {"routed_scaling_factor": 1.0}}
