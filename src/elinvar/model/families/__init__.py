"""The registry of model families.

A family is one file. It reads its config.json, lists its layers in order, and says where its
tensors lie if not under Llama's names.
"""

from elinvar.model.families import (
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

FAMILIES: dict[str, Family] = {
    name: family for module in _MODULES for name, family in module.FAMILIES.items()
}
"""By `model_type`."""
