"""nomic-embed-text: BERT with rotary positions, a gated MLP, and no biases in its layers.

Its released files have the names of their own code, and newer ones may have Transformers'.
"""

from collections.abc import Iterator

from elinvar.model.encoder import Encoder
from elinvar.model.families import bert
from elinvar.model.families.family import Family
from elinvar.model.gguf import encoders
from elinvar.model.layers import Mlp
from elinvar.model.layers.encoder_attention import EncoderSelfAttention
from elinvar.model.layers.rotary import Rotary, read_rotary, rotary_section
from elinvar.model.names import Source, fused, renamed
from elinvar.model.settings import Settings

_DEFAULTS = bert.DEFAULTS | {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 1000}
_RELEASED_SETTINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_RELEASED_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu"}
_NAMES = bert.EMBEDDING_NAMES | bert.HEAD_NAMES
_RELEASED_NAMES = {
    "embeddings.LayerNorm": "emb_ln",
    "model.layers": "encoder.layers",
    "self_attn": "attn",
    "o_proj": "out_proj",
    "up_proj": "fc11",
    "gate_proj": "fc12",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}


def build(settings: Settings) -> Encoder:
    settings = _with_native_names(settings).over(**_DEFAULTS)
    hidden_size = settings.size("hidden_size")
    heads = settings.size("num_attention_heads")
    head_dim = settings.size("head_dim") if settings.get("head_dim") else bert.head_dim(settings)
    rotary, max_positions = _read_rotary(settings, head_dim)
    attention = EncoderSelfAttention(
        hidden_size=hidden_size, heads=heads, kv_heads=heads, head_dim=head_dim, rotary=rotary
    )
    mlp = Mlp(
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        activation=settings.choice("hidden_act", bert.ACTIVATIONS, "silu"),
    )

    def aliases(name: str) -> Iterator[Source]:
        native = renamed(name, _NAMES)
        yield Source(native)
        released = renamed(native, _RELEASED_NAMES)
        rows = heads * head_dim
        yield next(fused(released, "Wqkv", q_proj=rows, k_proj=rows, v_proj=rows), Source(released))

    return Encoder(
        embedding=bert.embedding(settings),
        layers=bert.layers(settings, attention, mlp),
        max_positions=max_positions,
        classifier=bert.classifier(hidden_size),
        aliases=aliases,
    )


def _with_native_names(settings: Settings) -> Settings:
    """Adds Transformers' settings for those of the released code, and refuses what only that code does."""
    for name in ("moe_every_n_layers", "rotary_emb_scale_base"):
        settings.refuse(name, "use nomic-embed-text-v1.5, or a model like it")
    settings.require(
        causal=False,
        prenorm=False,
        parallel_block=False,
        use_rms_norm=False,
        qkv_proj_bias=False,
        mlp_fc1_bias=False,
        mlp_fc2_bias=False,
        rotary_emb_fraction=1,
        rotary_emb_interleaved=False,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    native = {new: settings.get(old) for old, new in _RELEASED_SETTINGS.items() if settings.get(old)}
    return settings.over(
        hidden_act=settings.choice("activation_function", _RELEASED_ACTIVATIONS, "swiglu"), **native
    )


def _read_rotary(settings: Settings, head_dim: int) -> tuple[Rotary, int]:
    """Dynamic scaling changes nothing within the trained length, so such a model is served up to that."""
    scaling = rotary_section(settings)
    if settings.get("rotary_scaling_factor") or scaling.get("rope_type", scaling.get("type")) == "dynamic":
        unscaled = settings.replacing(
            rope_scaling=None,
            rope_parameters={"rope_theta": scaling.get("rope_theta", settings.get("rope_theta"))},
        )
        rotary, longest = read_rotary(unscaled, head_dim)
        return rotary, min(longest, settings.size("max_trained_positions", longest))
    rotary, longest = read_rotary(settings, head_dim)
    return rotary, max(longest, settings.size("n_positions", longest))


FAMILIES = {"nomic_bert": Family(build, gguf=encoders.NOMIC_BERT, left_out=bert.left_out)}
