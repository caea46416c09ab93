"""The Llama architecture."""

from elinvar.errors import SetupError
from elinvar.model.config import DecoderConfig, Settings
from elinvar.model.decoder import Decoder, Layer, Linear
from elinvar.model.rotary import read_rotary
from elinvar.model.shard import WHOLE, Shard, Split
from elinvar.model.weights import Weights


def read_config(settings: Settings) -> DecoderConfig:
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SetupError(f"hidden_act {activation!r} in config.json is not supported; silu is")
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", hidden_size // heads)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        layers=settings.size("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=settings.size("max_position_embeddings", 2048),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rotary=read_rotary(settings, head_dim),
        tied_head=settings.flag("tie_word_embeddings", False),
        attention_bias=settings.flag("attention_bias", False),
        mlp_bias=settings.flag("mlp_bias", False),
    )


def load(config: DecoderConfig, weights: Weights, shard: Shard) -> Decoder:
    layers = [
        _load_layer(config, weights, shard, f"model.layers.{index}") for index in shard.layers(config.layers)
    ]
    hidden, table = config.hidden_size, "model.embed_tokens.weight"
    if config.tied_head and table not in weights:
        table = "lm_head.weight"
    embedding = weights.table(table, WHOLE.split(config.vocab_size), hidden) if shard.is_first else None
    if not shard.is_last:
        return Decoder(config, shard, embedding, layers, None, None)
    if config.tied_head and shard == WHOLE:
        head = embedding
    else:
        head = weights.table(
            table if config.tied_head else "lm_head.weight", shard.split(config.vocab_size), hidden
        )
    return Decoder(config, shard, embedding, layers, weights.vector("model.norm.weight", hidden), head)


def _load_layer(config: DecoderConfig, weights: Weights, shard: Shard, layer: str) -> Layer:
    hidden, inner = shard.split(config.hidden_size), shard.split(config.intermediate_size)
    queries, keys = (
        shard.split_heads(config.kv_heads, heads * config.head_dim)
        for heads in (config.heads, config.kv_heads)
    )

    def attention(inputs: Split, **parts: Split) -> Linear:
        named = {f"{layer}.self_attn.{name}": outputs for name, outputs in parts.items()}
        return weights.linear(named, inputs.total, bias=config.attention_bias)

    def mlp(inputs: Split, **parts: Split) -> Linear:
        named = {f"{layer}.mlp.{name}": outputs for name, outputs in parts.items()}
        return weights.linear(named, inputs.total, bias=config.mlp_bias, gated=len(parts) == 2)

    return Layer(
        attention_norm=weights.vector(f"{layer}.input_layernorm.weight", hidden.total),
        qkv=attention(hidden, q_proj=queries, k_proj=keys, v_proj=keys),
        attention_out=attention(queries, o_proj=hidden),
        mlp_norm=weights.vector(f"{layer}.post_attention_layernorm.weight", hidden.total),
        gate_up=mlp(hidden, gate_proj=inner, up_proj=inner),
        down=mlp(inner, down_proj=hidden),
    )
