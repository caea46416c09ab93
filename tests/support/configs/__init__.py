"""Small configs. Each module's `CONFIGS` has Transformers' settings by `model_type`."""

import importlib
import pkgutil

from tests.support import tiny

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tiny.END}
SIZES = {
    "vocab_size": tiny.TOKENS,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}


def all_configs():
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return {family: settings for module in modules for family, settings in module.CONFIGS.items()}
