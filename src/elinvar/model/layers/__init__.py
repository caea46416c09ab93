"""The parts that families build their layers from.

A part is plain data: its settings and the names of its tensors. So a model's size, state and
fingerprint are known before a weight is read. `load` reads the weights, and returns the part's
forward function.
"""

from elinvar.model.layers.attention import SelfAttention
from elinvar.model.layers.embedding import Embedding, LmHead
from elinvar.model.layers.mlp import Mlp
from elinvar.model.layers.moe import Moe
from elinvar.model.layers.norm import LayerNorm, Norm, RmsNorm
from elinvar.model.layers.sublayer import Layer, Sublayer

__all__ = [
    "Embedding",
    "Layer",
    "LayerNorm",
    "LmHead",
    "Mlp",
    "Moe",
    "Norm",
    "RmsNorm",
    "SelfAttention",
    "Sublayer",
]
