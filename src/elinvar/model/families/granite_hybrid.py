"""Granite 4: Granite whose layers mix tokens by Mamba-2 or by attention. It may have no experts."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families import granite
from elinvar.model.families.family import Family, multimodal
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.gguf import Gguf, Metadata, log_of_negated, unpermute_qk
from elinvar.model.layers.mamba2 import Mamba2, read_step_limits
from elinvar.model.layers.sublayer import Mixer
from elinvar.model.settings import Settings

_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}
_FOR_IMAGES = ("image_newline", "layerwise_projectors.*", "spatial_projectors.*")
_MAMBA_GGUF_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def build(settings: Settings) -> Decoder:
    settings = settings.over(shared_intermediate_size=1024, num_local_experts=8)
    settings.require(normalization_function="rmsnorm")
    config = LlamaConfig.read(settings)
    attention = granite.attention(settings, config)
    if not settings.choice("position_embedding_type", {"rope": True, "nope": False}, "nope"):
        attention = replace(attention, rotary=None)
    mixers: list[Mixer] = [
        _mamba(settings, config) if is_mamba else attention for is_mamba in _read_layers(settings, config)
    ]
    mlp = granite.moe if settings.get("num_local_experts") else granite.shared_mlp
    return granite.granite_decoder(settings, config, mixers, mlp(settings, config))


def _read_layers(settings: Settings, config: LlamaConfig) -> list[bool]:
    """Whether each layer is Mamba-2."""
    name = "layers_block_type" if settings.get("layers_block_type") else "layer_types"
    is_mamba = settings.choices(name, _IS_MAMBA) or [True] * config.layers
    if len(is_mamba) != config.layers:
        raise SetupError(f"{name} in config.json has {len(is_mamba)} entries, for {config.layers} layers")
    return is_mamba


def _mamba(settings: Settings, config: LlamaConfig) -> Mamba2:
    settings.require(hidden_act=("silu", "swish"))
    heads = settings.size("mamba_n_heads", 128)
    if settings.get("mamba_d_head", "auto") == "auto":
        head_dim = settings.size("mamba_expand", 2) * config.hidden_size // heads
        settings = settings.replacing(mamba_d_head=head_dim)
    return Mamba2(
        name="mamba",
        hidden_size=config.hidden_size,
        heads=heads,
        head_dim=settings.size("mamba_d_head"),
        groups=settings.size("mamba_n_groups", 1),
        state_size=settings.size("mamba_d_state", 256),
        taps=settings.size("mamba_d_conv", 4),
        norm_epsilon=config.norm_epsilon,
        conv_bias=settings.flag("mamba_conv_bias", True),
        bias=settings.flag("mamba_proj_bias", False),
        step_limits=read_step_limits(settings),
    )


def _build_text_of_vision(settings: Settings) -> Decoder:
    builders = {"granite4_vision_text": granite.build, "granite": granite.build, "granitemoehybrid": build}
    return settings.choice("model_type", builders, "granite4_vision_text")(settings)


def mamba_gguf_names(module: str) -> dict[str, str]:
    return {f"{module}.{name}": stored for name, stored in _MAMBA_GGUF_NAMES.items()}


def mamba_gguf_config(meta: Metadata) -> dict[str, Any]:
    heads = meta.size("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": meta.size("ssm.inner_size") // heads,
        "mamba_n_groups": meta.size("ssm.group_count"),
        "mamba_d_state": meta.size("ssm.state_size"),
        "mamba_d_conv": meta.size("ssm.conv_kernel"),
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in meta.shapes),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in meta.shapes),
    }


def restore(settings: Settings, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    return log_of_negated(tensor) if name.endswith(".A_log") else unpermute_qk(settings, name, tensor)


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    kv_heads = meta.per_layer("attention.head_count_kv")
    return {
        **granite.gguf_config(meta),
        **mamba_gguf_config(meta),
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "position_embedding_type": "rope" if meta.flag("rope.scaling.finetuned", True) else "nope",
    }


_GGUF = Gguf(
    architecture="granitehybrid",
    config=_gguf_config,
    names=granite.GGUF_NAMES | mamba_gguf_names("mamba"),
    restore=restore,
)
FAMILIES = {
    "granitemoehybrid": Family(build, gguf=_GGUF),
    "granite4_vision": Family(multimodal(_build_text_of_vision), left_out=lambda settings: _FOR_IMAGES),
}
