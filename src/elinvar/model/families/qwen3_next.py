"""Qwen3-Next: Qwen3.5's layers, with Gated DeltaNet's projections joined, key head by key head."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.model.decoder import Decoder
from elinvar.model.families import qwen3_5
from elinvar.model.families.family import Family
from elinvar.model.gguf import Gguf, in_layer
from elinvar.model.layers.delta_net import GatedDeltaNet
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import Source, stacked_experts
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(**_DEFAULTS)
    config = qwen3_5.read_config(settings)
    net = qwen3_5.read_delta_net(settings)
    moe = None
    feed_forwards: list[Mixer] = [config.mlp()] * config.layers
    if settings.get("num_experts"):
        moe = replace(qwen3_5.read_moe(settings, config), normalized=settings.flag("norm_topk_prob", True))
        step = settings.size("decoder_sparse_step", 1)
        for index in range(step - 1, config.layers, step):
            if index not in settings.items("mlp_only_layers"):
                feed_forwards[index] = moe

    def aliases(name: str) -> Iterator[Source]:
        module = name.rpartition(".in_proj_")[0]
        yield from _joined(net, name, f"{module}.in_proj_qkvz.weight", f"{module}.in_proj_ba.weight")
        if moe:
            yield from stacked_experts(name, moe.experts, moe.expert.intermediate_size)

    return replace(qwen3_5.decoder(settings, config, feed_forwards), aliases=aliases)


def _joined(net: GatedDeltaNet, name: str, qkvz: str, ba: str) -> Iterator[Source]:
    """A projection's rows. `qkvz` has `[q, k, v, z]` for each key head in turn, and `ba` has `[b, a]`."""
    sizes = (net.key_size, net.key_size, net.value_size, net.value_size)
    if name.endswith(".in_proj_qkv.weight"):
        yield Source(qkvz, shape=(sum(sizes), net.hidden_size), convert=partial(_qkv_rows, net))
    elif name.endswith(".in_proj_z.weight"):
        yield Source(qkvz, parts=sizes, part=3, groups=net.key_heads)
    elif name.endswith(".in_proj_b.weight"):
        yield Source(ba, parts=(net.value_heads, net.value_heads), part=0, groups=net.key_heads)
    elif name.endswith(".in_proj_a.weight"):
        yield Source(ba, parts=(net.value_heads, net.value_heads), part=1, groups=net.key_heads)


def _qkv_rows(net: GatedDeltaNet, qkvz: NDArray[Any]) -> NDArray[Any]:
    rows = np.arange(len(qkvz)).reshape(net.key_heads, -1)  # [key heads, q + k + v + z]
    q, k, v, _ = np.split(rows, [net.key_dim, 2 * net.key_dim, net.channels // net.key_heads], axis=1)
    return qkvz.take(np.concatenate([q.ravel(), k.ravel(), v.ravel()]), axis=0)


def _gguf_aliases(settings: Settings, name: str) -> Iterator[Source]:
    """Only older files keep `qkvz` joined."""
    if ".linear_attn." in name:
        net = qwen3_5.read_delta_net(settings)
        yield from _joined(net, name, in_layer(name, "ssm_in.weight"), in_layer(name, "ssm_ba.weight"))


_GGUF = Gguf(
    architecture="qwen3next",
    config=qwen3_5.gguf_config,
    names=qwen3_5.GGUF_NAMES,
    aliases=_gguf_aliases,
    restore=qwen3_5.unfold,
)

FAMILIES = {"qwen3_next": Family(build, gguf=_GGUF)}
