"""Qwen3.5 and later, dense or with experts. Three layers of four are Gated DeltaNet, and one attends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint import quantized
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.gguf import Gguf, Metadata, common_config, in_layer, less_one, log_of_negated
from elinvar.model.layers import Moe, RmsNorm, Sublayer
from elinvar.model.layers.attention import OutputGate
from elinvar.model.layers.delta_net import GatedDeltaNet
from elinvar.model.layers.mtp import MtpHead
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.names import Source, stacked_experts
from elinvar.model.settings import Settings

_NORM_OFFSET = 1.0
_SILU = ("silu", "swish")
_MTP_NAMES = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "shared_head.norm": "mtp.norm",
    "": "mtp.layers.0.",
}
_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_key_value_heads=4
    )
    config = read_config(settings)
    return decoder(settings, config, [config.mlp()] * config.layers)


def build_moe(settings: Settings) -> Decoder:
    settings = settings.over(
        hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2, num_experts=256, num_experts_per_tok=8
    )
    # No layer is dense, so the config need not give that size.
    config = read_config(settings.replacing(intermediate_size=1))
    moe = read_moe(settings, config)
    return replace(
        decoder(settings, config, [moe] * config.layers),
        aliases=lambda name: stacked_experts(name, moe.experts, moe.expert.intermediate_size),
    )


def decoder(settings: Settings, config: LlamaConfig, feed_forwards: Sequence[Mixer]) -> Decoder:
    delta_net = read_delta_net(settings)
    attention = replace(config.attention(), qk_norms=config.qk_norms(_NORM_OFFSET), gate=OutputGate("q_proj"))
    layers = [
        (
            Sublayer(_norm(config, "input_layernorm"), delta_net if is_linear else attention),
            Sublayer(_norm(config, "post_attention_layernorm"), feed_forward),
        )
        for is_linear, feed_forward in zip(_read_linear(settings), feed_forwards, strict=True)
    ]
    norm = _norm(config, "model.norm")
    mixing, feeding = layers[-1]
    mtp = MtpHead(len(layers), (replace(mixing, mixer=attention), feeding), norm, _MTP_NAMES)
    return replace(config.decoder(layers), norm=norm, mtp=mtp)


def read_config(settings: Settings) -> LlamaConfig:
    settings.require(
        hidden_act=_SILU, output_gate_type=_SILU, attn_output_gate=True, use_sliding_window=False
    )
    return LlamaConfig.read(settings.over(**_DEFAULTS).replacing(mlp_bias=False))


def read_delta_net(settings: Settings) -> GatedDeltaNet:
    return GatedDeltaNet(
        hidden_size=settings.size("hidden_size"),
        key_heads=settings.size("linear_num_key_heads", 16),
        value_heads=settings.size("linear_num_value_heads", 32),
        key_dim=settings.size("linear_key_head_dim", 128),
        value_dim=settings.size("linear_value_head_dim", 128),
        taps=settings.size("linear_conv_kernel_dim", 4),
        epsilon=settings.number("rms_norm_eps", 1e-6),
    )


def read_moe(settings: Settings, config: LlamaConfig) -> Moe:
    shared_size = settings.size("shared_expert_intermediate_size", 512)
    return Moe(
        expert=replace(config.mlp(), intermediate_size=settings.size("moe_intermediate_size", 512)),
        experts=settings.size("num_experts"),
        top_k=settings.size("num_experts_per_tok"),
        normalized=True,
        shared=replace(config.mlp(), name="shared_expert", intermediate_size=shared_size),
        shared_gate="shared_expert_gate",
    )


def _norm(config: LlamaConfig, name: str) -> RmsNorm:
    return replace(config.norm(name), offset=_NORM_OFFSET)


def _read_linear(settings: Settings) -> list[bool]:
    """For each layer, whether it is Gated DeltaNet."""
    layers = settings.size("num_hidden_layers")
    linear = settings.choices("layer_types", {"linear_attention": True, "full_attention": False})
    if not linear:
        interval = settings.size("full_attention_interval", 4)
        return [(index + 1) % interval != 0 for index in range(layers)]
    if len(linear) != layers:
        raise SetupError(f"layer_types in config.json has {len(linear)} entries, for {layers} layers")
    return linear


GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def gguf_config(meta: Metadata) -> dict[str, Any]:
    config = common_config(meta)
    value_heads = meta.size("ssm.time_step_rank")
    recurrent = meta.items("attention.recurrent_layers")[: config["num_hidden_layers"]]
    return config | {
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in recurrent],
        "full_attention_interval": meta.size("full_attention_interval", 4),
        "linear_num_key_heads": meta.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": meta.size("ssm.state_size"),
        "linear_value_head_dim": meta.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": meta.size("ssm.conv_kernel"),
        "shared_expert_intermediate_size": meta.get("expert_shared_feed_forward_length"),
    }


def unfold(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    """Undoes the converter's arithmetic."""
    if name.endswith(".A_log"):
        return log_of_negated(tensor)
    if name.endswith("norm.weight") and ".linear_attn." not in name:
        return less_one(tensor)
    return tensor


def _gguf_aliases(settings: Settings, name: str) -> Iterator[Source]:
    """Newer files join the projections in pairs."""
    net = read_delta_net(settings)
    pairs = {
        "attn_qkv_gate": {"in_proj_qkv": net.channels, "in_proj_z": net.value_size},
        "ssm_beta_alpha": {"in_proj_b": net.value_heads, "in_proj_a": net.value_heads},
    }
    for joined, sizes in pairs.items():
        for part, module in enumerate(sizes):
            if name.endswith(f".{module}.weight"):
                yield Source(in_layer(name, f"{joined}.weight"), parts=tuple(sizes.values()), part=part)


def _gguf_restore(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    tensor = unfold(settings, name, tensor)
    if ".linear_attn." not in name:
        return tensor
    net = read_delta_net(settings)
    if net.value_heads == net.key_heads:
        return tensor
    # The file has every key head's first value head, then every second one, and so on.
    heads = np.arange(net.value_heads).reshape(-1, net.key_heads).T.ravel()
    values = np.arange(net.value_size).reshape(net.value_heads, -1)[heads].ravel()
    channels = np.concatenate([np.arange(2 * net.key_size), 2 * net.key_size + values])
    match name.split(".linear_attn.")[1].removesuffix(".weight"):
        case "in_proj_qkv":
            return tensor.take(channels, axis=0)
        case "conv1d":
            return tensor.reshape(net.channels, -1).take(channels, axis=0).reshape(tensor.shape)
        case "in_proj_z":
            return tensor.take(values, axis=0)
        case "in_proj_b" | "in_proj_a" | "A_log" | "dt_bias":
            return tensor.take(heads, axis=0)
        case "out_proj":
            return _reorder_columns(tensor, heads)
    return tensor


def _reorder_columns(matrix: NDArray[Any], heads: NDArray[Any]) -> NDArray[Any]:
    """Reorders equal runs of columns. Quantized blocks move whole, or stay if they span heads."""
    if matrix.shape[1] % len(heads):
        columns = np.arange(quantized.shape_of(matrix)[1]).reshape(len(heads), -1)[heads].ravel()
        return quantized.with_input_order(matrix, np.argsort(columns))
    return matrix.reshape(len(matrix), len(heads), -1).take(heads, axis=1).reshape(matrix.shape)


_GGUF = Gguf(
    architecture="qwen35", config=gguf_config, names=GGUF_NAMES, aliases=_gguf_aliases, restore=_gguf_restore
)

FAMILIES = {
    "qwen3_5": Family(multimodal(build, tied=False)),
    "qwen3_5_text": Family(build, gguf=_GGUF),
    "qwen3_5_moe": Family(multimodal(build_moe, tied=False)),
    "qwen3_5_moe_text": Family(build_moe, gguf=replace(_GGUF, architecture="qwen35moe")),
}
