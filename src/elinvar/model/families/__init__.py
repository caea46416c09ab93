"""The registry of model families.

A family is one file. It reads its config.json, lists its layers in order, and says where its
tensors lie if not under Llama's names.
"""

from collections.abc import Callable
from typing import NamedTuple

from elinvar.model.decoder import Decoder
from elinvar.model.families import (
    gemma,
    gemma2,
    gemma3,
    gpt2,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from elinvar.model.fingerprint import Describe, describe_v1, describe_v2
from elinvar.model.settings import Settings


class Family(NamedTuple):
    build: Callable[[Settings], Decoder]
    describe: Describe = describe_v2
    """The description behind its fingerprints. It stays the one that it was released with."""


FAMILIES = {
    "gemma": Family(gemma.build, describe_v1),
    "gemma2": Family(gemma2.build, describe_v1),
    "gemma3": Family(gemma3.build_multimodal, describe_v1),
    "gemma3_text": Family(gemma3.build, describe_v1),
    "gpt2": Family(gpt2.build, describe_v1),
    "llama": Family(llama.build, describe_v1),
    "ministral": Family(mistral.build, describe_v1),
    "mistral": Family(mistral.build, describe_v1),
    "mixtral": Family(mixtral.build, describe_v1),
    "phi3": Family(phi3.build, describe_v1),
    "qwen2": Family(qwen2.build, describe_v1),
    "qwen3": Family(qwen3.build, describe_v1),
    "qwen3_moe": Family(qwen3_moe.build, describe_v1),
    "smollm3": Family(smollm3.build),
}
"""By `model_type`."""
