"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from elinvar.model.config import DecoderConfig
from elinvar.model.families import llama
from elinvar.model.settings import Settings


def read_config(settings: Settings) -> DecoderConfig:
    settings = settings.over(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return replace(llama.read_config(settings), windows=llama.read_windows(settings))
