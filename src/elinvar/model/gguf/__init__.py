"""What a family's file uses to say how llama.cpp's converter stores it."""

from elinvar.model.gguf.config import Metadata, common_config, rotary_scaling
from elinvar.model.gguf.format import Gguf, in_layer
from elinvar.model.gguf.restoring import less_one, log_of_negated, unpermute, unpermute_qk

__all__ = [
    "Gguf",
    "Metadata",
    "common_config",
    "in_layer",
    "less_one",
    "log_of_negated",
    "rotary_scaling",
    "unpermute",
    "unpermute_qk",
]
