"""Gemma 1: Llama with a scaled embedding, and norms that store their weight less 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf, less_one
from elinvar.model.layers import Embedding, Layer, LmHead, RmsNorm, Sublayer
from elinvar.model.settings import Settings

NORM_OFFSET = 1.0


def build(settings: Settings) -> Decoder:
    config = read_config(settings)
    layer = (
        Sublayer(norm(config, "input_layernorm"), config.attention()),
        Sublayer(norm(config, "post_attention_layernorm"), config.mlp()),
    )
    return decoder(config, [layer] * config.layers)


def read_config(settings: Settings) -> LlamaConfig:
    settings.refuse("use_bidirectional_attention", "this is an embedding model, not one that generates")
    activation = settings.get("hidden_activation", settings.get("hidden_act", "gelu"))
    if activation == "gelu":
        activation = "gelu_pytorch_tanh"  # The first releases say "gelu", and mean its tanh form.
    settings = settings.over(
        head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192, vocab_size=256000
    )
    return LlamaConfig.read(settings.replacing(hidden_act=activation))


def norm(config: LlamaConfig, name: str) -> RmsNorm:
    return replace(config.norm(name), offset=NORM_OFFSET)


def decoder(config: LlamaConfig, layers: Sequence[Layer], logit_cap: float = 0.0) -> Decoder:
    return Decoder(
        embedding=Embedding(config.vocab_size, config.hidden_size, scale=math.sqrt(config.hidden_size)),
        layers=layers,
        norm=norm(config, "model.norm"),
        lm_head=LmHead(config.tied_head, logit_cap),
        max_positions=config.max_positions,
    )


def restore_norms(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    return less_one(tensor) if name.endswith("norm.weight") else tensor


FAMILIES = {"gemma": Family(build, describe_v1, Gguf(architecture="gemma", restore=restore_norms))}
