"""Tiny random Llama checkpoints, the same bytes on every machine."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>"]
END = 2
MERGES = [
    ("Ġ", "t"),
    ("h", "e"),
    ("Ġt", "he"),
    ("o", "n"),
    ("on", "e"),
    ("Ġt", "w"),
    ("Ġtw", "o"),
    ("i", "n"),
]
TOKENS = len(SPECIAL) + 256 + len(MERGES)
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# No size is a multiple of a tile, and the heads do not add up to the hidden size.
CONFIG = {
    "model_type": "llama",
    "vocab_size": TOKENS,
    "hidden_size": 76,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}


def random_weights(config, seed=0):
    generator = np.random.Generator(np.random.PCG64(seed))

    def uniform(*shape, size):
        return generator.integers(-1024, 1024, shape).astype(np.float32) * np.float32(size / 1024)

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    weights = {"model.embed_tokens.weight": uniform(config["vocab_size"], hidden, size=0.5)}
    weights["model.norm.weight"] = 1 + uniform(hidden, size=0.25)
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = uniform(config["vocab_size"], hidden, size=0.5)
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = 1 + uniform(hidden, size=0.25)
        for name, shape in shapes.items():
            weights[f"model.layers.{layer}.{name}.weight"] = uniform(*shape, size=0.25)
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                weights[f"model.layers.{layer}.{name}.bias"] = uniform(shape[0], size=0.25)
    return weights


def write_tokenizer(folder):
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": SPECIAL[1], "eos_token": SPECIAL[END], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder, dtype=ml_dtypes.bfloat16, edit=None, **changes):
    """`edit` may change the float32 weights before they are saved."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    weights = random_weights(config)
    if edit:
        edit(weights)
    save_file({name: weight.astype(dtype) for name, weight in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    """A change to None removes the key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
