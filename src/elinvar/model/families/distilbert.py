"""DistilBERT: BERT without token types, under other names."""

from dataclasses import replace

from elinvar.model.encoder import Encoder
from elinvar.model.families import bert
from elinvar.model.families.family import Family
from elinvar.model.settings import Settings

_NAMES = {
    **bert.NAMES,
    "model.layers": "transformer.layer",
    **{f"self_attn.{part}_proj": f"attention.{part}_lin" for part in "qkv"},
    "self_attn.o_proj": "attention.out_lin",
    "post_attention_layernorm": "sa_layer_norm",
    "mlp.up_proj": "ffn.lin1",
    "mlp.down_proj": "ffn.lin2",
    "post_mlp_layernorm": "output_layer_norm",
    "score.dense": "pre_classifier",
}


def build(settings: Settings) -> Encoder:
    hidden_size = settings.size("dim", 768)
    settings.choice("activation", bert.ACTIVATIONS, "gelu")  # So that an error has this family's name for it.
    as_bert = settings.replacing(
        hidden_size=hidden_size,
        intermediate_size=settings.size("hidden_dim", 3072),
        num_hidden_layers=settings.size("n_layers", 6),
        num_attention_heads=settings.size("n_heads", 12),
        hidden_act=settings.get("activation"),
        layer_norm_eps=None,
        type_vocab_size=0,
    )
    return replace(bert.build(as_bert, _NAMES), classifier=bert.classifier(hidden_size, "relu"))


def _left_out(settings: Settings) -> list[str]:
    return [*bert.left_out(settings), "vocab_*", "pre_classifier.*"]


FAMILIES = {"distilbert": Family(build, left_out=_left_out)}
