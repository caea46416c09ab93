from tests.support.configs import SIZES, TOKENS

GRANITE = (
    SIZES
    | TOKENS
    | {
        "embedding_multiplier": 3,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    }
)
EXPERTS = {"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 3}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
CONFIGS = {
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"num_hidden_layers": 2},
    "granitemoehybrid": GRANITE
    | EXPERTS
    | {
        "shared_intermediate_size": 96,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 3,
        "mamba_d_head": 64,
        "mamba_d_state": 20,
        "mamba_chunk_size": 32,
    },
    "granite4_vision": {
        "text_config": GRANITE | {"num_hidden_layers": 2},
        "vision_config": VISION,
        "qformer_config": {"intermediate_size": 8},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "tie_word_embeddings": True,
    },
}
GGUF_FOLDED = {"granitemoehybrid"}
