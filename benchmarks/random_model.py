"""Writes a Llama checkpoint of a real model's shape, with random weights, a layer at a time."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

_SHARED = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-5}
LLAMA_2_7B = _SHARED | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "num_key_value_heads": 32,
    "max_position_embeddings": 4096,
}
LLAMA_3_8B = _SHARED | {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}


def write_random_model(folder: Path, config: dict) -> Path:
    """A folder that is already complete is kept."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        **{
            f"self_attn.{name}_proj": (rows, hidden)
            for name, rows in zip("qkvo", (hidden, keys, keys, hidden), strict=True)
        },
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,)),
    }
    shards = [
        {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    ]
    shards += [
        {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        for index in range(config["num_hidden_layers"])
    ]

    generator, owners = np.random.default_rng(0), {}
    # Drawing billions of numbers would take minutes. A prime number of them is repeated instead.
    pool = (generator.standard_normal(1_000_003, np.float32) / math.sqrt(hidden)).astype(ml_dtypes.bfloat16)
    for index, shard in enumerate(shards):
        tensors = {
            f"{name}.weight": np.resize(np.roll(pool, generator.integers(len(pool))), shape)
            if len(shape) == 2
            else np.ones(shape, pool.dtype)
            for name, shape in shard.items()
        }
        save_file(tensors, folder / f"model-{index}.safetensors", {"format": "pt"})
        owners |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(kind | config))
    return folder


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    return np.random.default_rng().integers(3, vocabulary, (count, length)).tolist()
