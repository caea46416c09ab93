"""A description tells apart every two models that could give different bits."""

import copy
import dataclasses
import json

import pytest

from elinvar.backend.ops.linear import Clamp
from elinvar.model.families import FAMILIES
from elinvar.model.fingerprint import describe_v2
from elinvar.model.layers import Embedding, LayerNorm, LmHead, Mlp, Moe, RmsNorm, SelfAttention, Sublayer
from elinvar.model.layers.attention import OutputGate, PositionScale
from elinvar.model.layers.delta_net import GatedDeltaNet
from elinvar.model.layers.latent_attention import LatentAttention
from elinvar.model.layers.mamba2 import Mamba2
from elinvar.model.layers.mlp_beside_experts import MlpBesideExperts
from elinvar.model.layers.moe import Latent
from elinvar.model.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from elinvar.model.layers.rotary import Rotary
from elinvar.model.layers.router import Router
from elinvar.model.layers.short_conv import ShortConv
from elinvar.model.settings import Settings
from tests.support import seeded

NORM = RmsNorm("norm", 8, 1e-5)
ROTARY = Rotary((1.0, 0.1))
MLP = Mlp(hidden_size=8, intermediate_size=16, activation="silu", clamp=Clamp(7.0, 1.7))
MOE = Moe(expert=MLP, experts=4, top_k=2, normalized=True, shared=MLP, shared_gate="gate")
PARTS = [
    NORM,
    ROTARY,
    MLP,
    MOE,
    dataclasses.replace(MOE, shared_gate=None, latent=Latent(16)),
    Router(choice_bias="bias", expert_scales="scales"),
    LayerNorm("norm", 8, 1e-5),
    Embedding(10, 8, norm=NORM),
    LmHead(tied=True),
    SelfAttention(
        hidden_size=8,
        heads=6,
        kv_heads=1,
        head_dim=4,
        rotary=ROTARY,
        scale=0.5,
        qk_norms=(NORM, NORM),
        kv_source=0,
        gate=OutputGate("gate"),
        position_scale=PositionScale(0.1, 64),
    ),
    LatentAttention(
        hidden_size=8,
        heads=2,
        query_rank=4,
        latent_dim=4,
        key_dim=4,
        value_dim=4,
        rotary=ROTARY,
        interleaved=True,
        scale=0.5,
        epsilon=1e-5,
        bias=False,
    ),
    GatedDeltaNet(hidden_size=8, key_heads=2, value_heads=2, key_dim=4, value_dim=4, taps=4, epsilon=1e-5),
    Mamba2(
        name="mamba",
        hidden_size=8,
        heads=2,
        head_dim=4,
        groups=2,
        state_size=4,
        taps=4,
        norm_epsilon=1e-5,
        step_limits=(0.0, 1.0),
    ),
    ShortConv(hidden_size=8, taps=3, bias=False),
    MlpBesideExperts(mlp=MLP, moe=MOE, epsilon=1e-5),
    PerLayerEmbedding(vocab_size=10, hidden_size=8, layers=2, size=4, epsilon=1e-5),
    PerLayerInput(index=0, hidden_size=8, size=4, activation="gelu"),
    Sublayer(NORM, MLP, NORM, scalar="scalar"),
]
CHANGES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 50,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "max_position_embeddings": 9000,
    "rms_norm_eps": 0.1,
    "rope_theta": 77.0,
    "rope_local_base_freq": 77.0,
    "attention_bias": True,
    "mlp_bias": True,
    "hidden_act": "gelu_new",
    "sliding_window": 11,
    "sliding_window_pattern": 2,
    "max_window_layers": 1,
    "query_pre_attn_scalar": 7,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 3.0,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "norm_topk_prob": True,
    "mlp_only_layers": [0],
    "decoder_sparse_step": 2,
    "no_rope_layer_interval": 3,
    "n_inner": 50,
    "layer_norm_epsilon": 0.1,
    "scale_attn_weights": False,
}


def changed(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 2
    if isinstance(value, str):
        return value + "x"
    if isinstance(value, Clamp):
        return value._replace(limit=changed(value.limit))
    if isinstance(value, tuple):
        return (*value[:-1], changed(value[-1]))
    name = dataclasses.fields(value)[0].name
    return dataclasses.replace(value, **{name: changed(getattr(value, name))})


@pytest.mark.parametrize("kind", dict.fromkeys(map(type, PARTS)))
def test_every_setting_of_a_part_is_in_its_description(kind):
    untested = {field.name for field in dataclasses.fields(kind)}
    for example in (part for part in PARTS if type(part) is kind):
        for name in [name for name in untested if getattr(example, name) is not None]:
            # A copy is not checked, so one size can change without those that it divides.
            other = copy.copy(example)
            object.__setattr__(other, name, changed(getattr(example, name)))
            assert json.dumps(other.describe()) != json.dumps(example.describe()), name
            untested.remove(name)
    assert not untested


@pytest.mark.parametrize(
    "name",
    sorted(
        name for name, family in FAMILIES.items() if family.describe is not describe_v2 and name != "gemma3"
    ),
)
def test_a_setting_that_changes_a_layer_changes_the_familys_description(name):
    family = FAMILIES[name]
    config = seeded.SIZES | seeded.SETTINGS[name]
    if "layer_types" in config:
        del config["layer_types"]
    original = family.build(Settings(config))
    effective = 0
    for key, value in CHANGES.items():
        other = family.build(Settings(config | {key: value}))
        if describe_v2(other) != describe_v2(original):
            effective += 1
            assert family.describe(other) != family.describe(original), key
    assert effective >= 4
