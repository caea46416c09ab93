from tests.support.configs import SIZES, TOKENS

NEMOTRON_H = (
    SIZES
    | TOKENS
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "head_dim": 24,
        "mamba_num_heads": 6,
        "mamba_head_dim": 24,
        "n_groups": 3,
        "ssm_state_size": 20,
        "chunk_size": 32,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "moe_shared_expert_intermediate_size": 160,
        "moe_latent_size": 64,
        "routed_scaling_factor": 1.5,
    }
)
VISION = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "max_img_size": 32}
CONFIGS = {
    "nemotron_h": NEMOTRON_H,
    "nemotron_h_omni": {
        "text_config": NEMOTRON_H
        | {
            "num_hidden_layers": 3,
            "hybrid_override_pattern": "*EM",
            "moe_latent_size": None,
            "architectures": ["NemotronHForCausalLM"],
        },
        "vision_config": VISION | {"video_temporal_patch_size": 2},
        "vision_hidden_size": 8,
        "projector_hidden_size": 8,
    },
}
# The converter wants the heads together to be a multiple of 64 wide.
GGUF_CHANGES = {family: {"mamba_num_heads": 24} for family in CONFIGS}
GGUF_FOLDED = set(CONFIGS)
