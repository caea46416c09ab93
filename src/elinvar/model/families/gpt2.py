"""GPT-2: learned positions, layer norms, an MLP without gates, and transposed matrices."""

import math
from collections.abc import Iterator
from dataclasses import replace

from elinvar.model.config import DecoderConfig
from elinvar.model.families.llama import ACTIVATIONS
from elinvar.model.names import Source, fused
from elinvar.model.settings import Settings

_NAMES = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "model.norm": "model.ln_f",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


def read_config(settings: Settings) -> DecoderConfig:
    settings.refuse("add_cross_attention", "this is half of an encoder-decoder model")
    hidden_size, heads, layers = (
        settings.size("n_embd", 768),
        settings.size("n_head", 12),
        settings.size("n_layer", 12),
    )
    scale = 1 / math.sqrt(hidden_size / heads) if settings.flag("scale_attn_weights", True) else 1.0
    by_layer = settings.flag("scale_attn_by_inverse_layer_idx", False)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size", 50257),
        hidden_size=hidden_size,
        intermediate_size=settings.size("n_inner", 4 * hidden_size),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        max_positions=settings.size("n_positions", 1024),
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-5),
        rotary=None,
        tied_head=settings.flag("tie_word_embeddings", True),
        attention_bias=True,
        mlp_bias=True,
        activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated_mlp=False,
        layer_norms=True,
        attention_scales=tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers)),
    )


def aliases(name: str, config: DecoderConfig) -> Iterator[Source]:
    transposed, size = name.endswith("_proj.weight"), config.hidden_size
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    source = next(fused(name, "c_attn", q_proj=size, k_proj=size, v_proj=size), Source(name))
    yield replace(source, transposed=transposed)
