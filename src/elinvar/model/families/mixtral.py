"""Mixtral: Mistral with experts in every layer."""

from collections.abc import Iterator
from dataclasses import replace

from elinvar.model.config import DecoderConfig, Mixture
from elinvar.model.families import mistral
from elinvar.model.names import Source, stacked_experts
from elinvar.model.settings import Settings

_NAMES = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def read_config(settings: Settings) -> DecoderConfig:
    config = mistral.read_config(settings.over(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5))
    mixture = Mixture(
        experts=settings.size("num_local_experts", settings.get("num_experts", 8)),
        chosen=settings.size("num_experts_per_tok", 2),
        size=config.intermediate_size,
        normalized=True,
        layers=tuple(range(config.layers)),
    )
    return replace(config, mixture=mixture)


def aliases(name: str, config: DecoderConfig) -> Iterator[Source]:
    yield from stacked_experts(name, config)
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    yield Source(name)
