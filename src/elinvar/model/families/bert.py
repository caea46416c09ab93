"""BERT: learned positions and token types, and a layer norm after each sum."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from elinvar.backend.base import Activation
from elinvar.errors import SetupError
from elinvar.model.encoder import Classifier, Encoder
from elinvar.model.families import llama
from elinvar.model.families.family import Family
from elinvar.model.gguf import encoders
from elinvar.model.layers import Embedding, LayerNorm, Mlp
from elinvar.model.layers.encoder_attention import EncoderSelfAttention, RelativeBias
from elinvar.model.layers.encoder_sublayer import EncoderLayer, EncoderSublayer
from elinvar.model.layers.head import Dense
from elinvar.model.names import Aliases, Source, renamed
from elinvar.model.settings import Settings

ACTIVATIONS: dict[str, Activation] = llama.ACTIVATIONS | {"gelu": "gelu_erf", "relu": "relu"}
DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}
EMBEDDING_NAMES = {
    "model.embed_tokens": "embeddings.word_embeddings",
    "model.embed_positions": "embeddings.position_embeddings",
    "model.embed_token_types": "embeddings.token_type_embeddings",
    "model.embed_norm": "embeddings.LayerNorm",
}
HEAD_NAMES = {"score.dense": "pooler.dense", "score": "classifier"}
NAMES = {
    **EMBEDDING_NAMES,
    "model.layers": "encoder.layer",
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.o_proj": "attention.output.dense",
    "post_attention_layernorm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "post_mlp_layernorm": "output.LayerNorm",
    **HEAD_NAMES,
}
_OLD_NORM_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def build(
    settings: Settings,
    names: Mapping[str, str] = NAMES,
    first_position: int = 0,
    relative_bias: RelativeBias | None = None,
) -> Encoder:
    """The other arguments are for the families that differ from BERT in little else."""
    settings = settings.over(**DEFAULTS)
    settings.refuse("is_decoder", "only BERT's encoder is served")
    settings.refuse("pruned_heads", "every layer must have the same shape")
    settings.require(position_embedding_type="absolute")
    hidden_size = settings.size("hidden_size")
    heads = settings.size("num_attention_heads")
    positions = settings.size("max_position_embeddings")
    if positions <= first_position:
        raise SetupError(f"{settings.file} has {positions} positions, and texts start at {first_position}")
    attention = EncoderSelfAttention(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim(settings),
        bias=True,
        relative_bias=relative_bias,
    )
    mlp = Mlp(
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        activation=settings.choice("hidden_act", ACTIVATIONS, "gelu"),
        gated=False,
        bias=True,
    )
    return Encoder(
        embedding=replace(embedding(settings), learned_positions=positions, first_position=first_position),
        layers=layers(settings, attention, mlp),
        max_positions=positions - first_position,
        classifier=classifier(hidden_size),
        aliases=_aliases(names),
    )


def head_dim(settings: Settings) -> int:
    hidden_size = settings.size("hidden_size")
    heads = settings.size("num_attention_heads")
    if hidden_size % heads:
        raise SetupError(f"{settings.file} has a hidden size of {hidden_size}, no multiple of {heads} heads")
    return hidden_size // heads


def embedding(settings: Settings) -> Embedding:
    """Without positions."""
    return Embedding(
        settings.size("vocab_size"),
        settings.size("hidden_size"),
        norm=_norm(settings, "model.embed_norm"),
        token_types=settings.size("type_vocab_size") if settings.get("type_vocab_size") else 0,
    )


def layers(settings: Settings, attention: EncoderSelfAttention, mlp: Mlp) -> list[EncoderLayer]:
    layer = (
        EncoderSublayer(attention, sum_norm=_norm(settings, "post_attention_layernorm")),
        EncoderSublayer(mlp, sum_norm=_norm(settings, "post_mlp_layernorm")),
    )
    return [layer] * settings.size("num_hidden_layers")


def classifier(hidden_size: int, activation: Activation = "tanh") -> Classifier:
    dense = Dense("score.dense", hidden_size, hidden_size, activation=activation)
    return Classifier("first", [dense, Dense("score", hidden_size, 1)])


def left_out(settings: Settings) -> list[str]:
    """The heads of pretraining and of other tasks."""
    return ["cls.*", "lm_head.*", "pooler.*", "classifier.*", "qa_outputs.*", "*token_type_ids"]


def _norm(settings: Settings, name: str) -> LayerNorm:
    return LayerNorm(name, settings.size("hidden_size"), settings.number("layer_norm_eps", 1e-12))


def _aliases(names: Mapping[str, str]) -> Aliases:
    def aliases(name: str) -> Iterator[Source]:
        stored = renamed(name, names)
        yield Source(renamed(stored, _OLD_NORM_NAMES))
        yield Source(stored)

    return aliases


FAMILIES = {"bert": Family(build, gguf=encoders.BERT, left_out=left_out)}
