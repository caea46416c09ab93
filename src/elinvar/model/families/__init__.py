"""A family says how its config.json maps to the shared decoder, and where its tensors lie if not
under Llama's names."""

from collections.abc import Callable
from typing import NamedTuple

from elinvar.model.config import DecoderConfig
from elinvar.model.families import gemma, gpt2, llama, mistral, mixtral, phi3, qwen
from elinvar.model.names import Aliases, stacked_experts
from elinvar.model.settings import Settings


class Family(NamedTuple):
    read_config: Callable[[Settings], DecoderConfig]
    aliases: Aliases = lambda name, config: ()


FAMILIES = {
    "gemma": Family(gemma.read_gemma1),
    "gemma2": Family(gemma.read_gemma2),
    "gemma3": Family(gemma.read_multimodal),
    "gemma3_text": Family(gemma.read_gemma3),
    "gpt2": Family(gpt2.read_config, gpt2.aliases),
    "llama": Family(llama.read_config),
    "ministral": Family(mistral.read_config),
    "mistral": Family(mistral.read_config),
    "mixtral": Family(mixtral.read_config, mixtral.aliases),
    "phi3": Family(phi3.read_config, phi3.aliases),
    "qwen2": Family(qwen.read_qwen2),
    "qwen3": Family(qwen.read_qwen3),
    "qwen3_moe": Family(qwen.read_moe, stacked_experts),
}
"""By `model_type`."""
