from tests.support.configs import SIZES, TOKENS

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False}
CONFIGS = {
    "gpt_oss": SIZES
    | TOKENS
    | {
        "head_dim": 24,
        "sliding_window": 37,
        "rope_parameters": _YARN | {"rope_theta": 150000.0},
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.2,
        "swiglu_alpha": 1.4,
    }
}
GGUF_CHANGES = {"gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}}
