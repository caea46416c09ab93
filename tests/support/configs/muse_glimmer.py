from tests.support.configs import SIZES, TOKENS

_TEXT = {
    "num_hidden_layers": 5,
    "head_dim": 24,
    "sliding_window": 37,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "qk_scale_factor": 1.7,
    "output_multiplier": 1.3,
    "final_logit_softcapping": 5.0,
    "rms_norm_eps": 0.003,
    "post_norm_eps": 0.1,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}
CONFIGS = {
    "muse_glimmer": {
        "text_config": SIZES | TOKENS | _TEXT,
        "vision_config": _VISION,
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    }
}
GGUF_CHANGES = {"muse_glimmer": {"post_norm_eps": 1e-8}}
GGUF_FOLDED = {"muse_glimmer"}
