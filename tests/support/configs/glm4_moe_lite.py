"""GLM-4.7-Flash."""

from tests.support.configs import SIZES, TOKENS

CONFIGS = {
    "glm4_moe_lite": SIZES
    | TOKENS
    | {
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "q_lora_rank": 36,
        "kv_lora_rank": 44,
        "qk_nope_head_dim": 18,
        "qk_rope_head_dim": 10,
        "v_head_dim": 22,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "first_k_dense_replace": 1,
    }
}
