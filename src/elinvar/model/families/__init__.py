"""The registry of model families.

A family is one file. It reads its config.json, lists its layers in order, and says where its
tensors lie if not under Llama's names.
"""

from elinvar.model.families import (
    bert,
    distilbert,
    embedding_gemma,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe_lite,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    mixtral,
    modernbert,
    mpnet,
    muse_glimmer,
    nemotron_h,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    roberta,
    smollm3,
)
from elinvar.model.families.family import Family

_MODULES = (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe_lite,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    mixtral,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
_ENCODER_MODULES = (bert, distilbert, embedding_gemma, modernbert, mpnet, nomic_bert, roberta)

FAMILIES: dict[str, Family] = {
    name: family for module in _MODULES for name, family in module.FAMILIES.items()
}
"""The decoders, by `model_type`."""
ENCODERS: dict[str, Family] = {
    name: family for module in _ENCODER_MODULES for name, family in module.FAMILIES.items()
}
"""A `model_type` that is in both is an encoder where its config has `use_bidirectional_attention`."""
