"""Phi-3 and Phi-4: Mistral with fused matrices and longrope."""

from collections.abc import Iterator

from elinvar.model.config import DecoderConfig
from elinvar.model.families import mistral
from elinvar.model.names import Source, fused
from elinvar.model.rotary import rotary_section
from elinvar.model.settings import Settings


def read_config(settings: Settings) -> DecoderConfig:
    scaling = rotary_section(settings)
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # Its earlier names.
        settings = settings.replacing(rope_scaling=scaling.replacing(rope_type="longrope").values)
    defaults = {"sliding_window": None, "num_key_value_heads": None, "rms_norm_eps": 1e-5}
    return mistral.read_config(
        settings.over(**defaults, max_position_embeddings=4096, original_max_position_embeddings=4096)
    )


def aliases(name: str, config: DecoderConfig) -> Iterator[Source]:
    queries, keys, inner = (
        config.heads * config.head_dim,
        config.kv_heads * config.head_dim,
        config.intermediate_size,
    )
    yield from fused(name, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
    yield from fused(name, "gate_up_proj", gate_proj=inner, up_proj=inner)
