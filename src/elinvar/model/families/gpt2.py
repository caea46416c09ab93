"""GPT-2: learned positions, layer norms, an MLP without gates, and transposed matrices."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import ACTIVATIONS
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf, Metadata
from elinvar.model.layers import Embedding, LayerNorm, LmHead, Mlp, SelfAttention, Sublayer
from elinvar.model.names import Source, fused, renamed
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


def build(settings: Settings) -> Decoder:
    settings.refuse("add_cross_attention", "this is half of an encoder-decoder model")
    hidden_size = settings.size("n_embd", 768)
    heads = settings.size("n_head", 12)
    positions = settings.size("n_positions", 1024)
    epsilon = settings.number("layer_norm_epsilon", 1e-5)
    attention = SelfAttention(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        rotary=None,
        qkv_bias=True,
        output_bias=True,
    )
    mlp = Mlp(
        hidden_size=hidden_size,
        intermediate_size=settings.size("n_inner", 4 * hidden_size),
        activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        bias=True,
    )
    layers = [
        (
            Sublayer(LayerNorm("input_layernorm", hidden_size, epsilon), replace(attention, scale=scale)),
            Sublayer(LayerNorm("post_attention_layernorm", hidden_size, epsilon), mlp),
        )
        for scale in _read_attention_scales(settings, hidden_size / heads)
    ]

    def aliases(name: str) -> Iterator[Source]:
        stored = renamed(name, _NAMES)
        joined = fused(stored, "c_attn", q_proj=hidden_size, k_proj=hidden_size, v_proj=hidden_size)
        yield replace(next(joined, Source(stored)), transposed=name.endswith("_proj.weight"))

    return Decoder(
        embedding=Embedding(settings.size("vocab_size", 50257), hidden_size, learned_positions=positions),
        layers=layers,
        norm=LayerNorm("model.norm", hidden_size, epsilon),
        lm_head=LmHead(settings.flag("tie_word_embeddings", True)),
        max_positions=positions,
        aliases=aliases,
    )


def _read_attention_scales(settings: Settings, head_dim: float) -> list[float]:
    layers = settings.size("n_layer", 12)
    scale = 1 / math.sqrt(head_dim) if settings.flag("scale_attn_weights", True) else 1.0
    if settings.flag("scale_attn_by_inverse_layer_idx", False):
        return [scale / (index + 1) for index in range(layers)]
    return [scale] * layers


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    return {
        "vocab_size": meta.vocab_size,
        "n_embd": meta.get("embedding_length"),
        "n_inner": meta.shapes.get("blk.0.ffn_up.weight", [None])[0],
        "n_head": meta.get("attention.head_count"),
        "n_layer": meta.layers,
        "n_positions": meta.shapes.get("position_embd.weight", [None])[0],
        "layer_norm_epsilon": meta.get("attention.layer_norm_epsilon"),
        "tie_word_embeddings": "output.weight" not in meta.shapes,
    }


GGUF = Gguf(architecture="gpt2", config=_gguf_config)
FAMILIES = {"gpt2": Family(build, describe_v1, GGUF)}
