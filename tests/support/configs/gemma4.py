"""Gemma 4, in the shapes of its small models, of its model with experts, and of its unified one."""

from tests.support.configs import SIZES, TOKENS

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = (
    SIZES
    | TOKENS
    | {
        "head_dim": 12,
        "global_head_dim": 24,
        "sliding_window": 37,
        "final_logit_softcapping": 5.0,
        "layer_types": [SLIDING, SLIDING, FULL],
    }
)
SMALL = TEXT | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
LARGE = TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
EXPERTS = LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
CONFIGS = {
    "gemma4": {"text_config": SMALL},
    "gemma4_text": EXPERTS,
    "gemma4_unified": {"text_config": LARGE},
    "gemma4_unified_text": TEXT,
}
GGUF_CHANGES = {"gemma4_unified_text": None}
