from tests.support.configs import SIZES, TOKENS

_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_TEXT = SIZES | TOKENS | {"head_dim": 24, "rope_parameters": _ROTARY}
_VISION = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "image_size": 28,
    "patch_size": 14,
}
CONFIGS = {
    "ministral3": _TEXT,
    "mistral3": {"text_config": _TEXT | {"model_type": "ministral3"}, "vision_config": _VISION},
}
GGUF_CHANGES = dict.fromkeys(CONFIGS)
