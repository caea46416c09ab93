"""ModernBERT: norms first, rotary positions and a gated MLP. Two layers of three see only nearby tokens."""

from collections.abc import Iterator
from dataclasses import replace

from elinvar.backend.ops.encoder import PoolingMode
from elinvar.model.encoder import Classifier, Encoder
from elinvar.model.families import bert
from elinvar.model.families.family import Family
from elinvar.model.families.llama import read_windows
from elinvar.model.gguf import encoders
from elinvar.model.layers import Embedding, LayerNorm, Mlp
from elinvar.model.layers.encoder_attention import EncoderSelfAttention
from elinvar.model.layers.encoder_sublayer import EncoderSublayer
from elinvar.model.layers.head import Dense, HeadNorm
from elinvar.model.layers.rotary import Rotary, read_rotary
from elinvar.model.names import Source, fused, renamed
from elinvar.model.settings import Settings

_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "local_rope_theta": 10000.0,
}
_NAMES = {
    "embed_tokens": "embeddings.tok_embeddings",
    "embed_norm": "embeddings.norm",
    "model.norm": "model.final_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn": "attn",
    "o_proj": "Wo",
    "down_proj": "Wo",
    "score.dense": "head.dense",
    "score.norm": "head.norm",
    "score": "classifier",
}
_POOLING: dict[str, PoolingMode] = {"cls": "first", "mean": "mean"}


def build(settings: Settings) -> Encoder:
    settings = settings.over(**_DEFAULTS)
    hidden_size = settings.size("hidden_size")
    inner = settings.size("intermediate_size")
    mlp = Mlp(
        hidden_size=hidden_size,
        intermediate_size=inner,
        activation=settings.choice("hidden_activation", bert.ACTIVATIONS, "gelu"),
        bias=settings.flag("mlp_bias", False),
    )
    layers = [
        (
            # The first layer's input has just been normalized.
            EncoderSublayer(attention, norm=_norm(settings, "input_layernorm") if index else None),
            EncoderSublayer(mlp, norm=_norm(settings, "post_attention_layernorm")),
        )
        for index, attention in enumerate(_read_attentions(settings))
    ]

    def aliases(name: str) -> Iterator[Source]:
        stored = renamed(name, _NAMES)
        qkv = fused(stored, "Wqkv", q_proj=hidden_size, k_proj=hidden_size, v_proj=hidden_size)
        gate_up = fused(stored, "Wi", gate_proj=inner, up_proj=inner)
        yield next(qkv, next(gate_up, Source(stored)))

    return Encoder(
        embedding=Embedding(
            settings.size("vocab_size"), hidden_size, norm=_norm(settings, "model.embed_norm")
        ),
        layers=layers,
        norm=_norm(settings, "model.norm"),
        max_positions=settings.size("max_position_embeddings"),
        classifier=_read_classifier(settings),
        aliases=aliases,
    )


def _norm(settings: Settings, name: str) -> LayerNorm:
    epsilon = settings.number("norm_eps", 1e-5)
    return LayerNorm(name, settings.size("hidden_size"), epsilon, settings.flag("norm_bias", False))


def _read_attentions(settings: Settings) -> list[EncoderSelfAttention]:
    heads = settings.size("num_attention_heads")
    global_theta = settings.number("global_rope_theta", 160000)
    full = EncoderSelfAttention(
        hidden_size=settings.size("hidden_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=bert.head_dim(settings),
        rotary=_read_rotary(settings, "full_attention", global_theta),
        bias=settings.flag("attention_bias", False),
    )
    local = _read_rotary(settings, "sliding_attention", settings.number("local_rope_theta", global_theta))
    period = settings.size("global_attn_every_n_layers", 3)
    sliding = settings.replacing(sliding_window=settings.size("local_attention", 128))
    windows = read_windows(sliding, lambda index: index % period != 0)
    return [replace(full, rotary=local, reach=window // 2) if window else full for window in windows]


def _read_rotary(settings: Settings, layer_type: str, theta: float) -> Rotary:
    own = settings.section("rope_parameters").section(layer_type).values
    merged = {**own, **settings.section("rope_scaling").values}
    rotary, _ = read_rotary(
        settings.replacing(rope_parameters=merged, rope_scaling=None, rope_theta=theta),
        bert.head_dim(settings),
    )
    return rotary


def _read_classifier(settings: Settings) -> Classifier:
    size = settings.size("hidden_size")
    activation = settings.choice("classifier_activation", bert.ACTIVATIONS, "gelu")
    head = (
        Dense("score.dense", size, size, settings.flag("classifier_bias", False), activation),
        HeadNorm(_norm(settings, "score.norm")),
        Dense("score", size, 1),
    )
    return Classifier(settings.choice("classifier_pooling", _POOLING, "cls"), head)


def _left_out(settings: Settings) -> list[str]:
    return [*bert.left_out(settings), "head.*", "decoder.*"]


FAMILIES = {"modernbert": Family(build, gguf=encoders.MODERN_BERT, left_out=_left_out)}
