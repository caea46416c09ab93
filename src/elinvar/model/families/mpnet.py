"""MPNet: RoBERTa without token types, and with a learned bias for the distance between two tokens."""

from elinvar.model.encoder import Encoder
from elinvar.model.families import bert, roberta
from elinvar.model.families.family import Family
from elinvar.model.layers.encoder_attention import RelativeBias
from elinvar.model.settings import Settings

_NAMES = {
    **bert.NAMES,
    **{f"self_attn.{part}_proj": f"attention.attn.{part}" for part in "qkvo"},
    "post_attention_layernorm": "attention.LayerNorm",
    "model.relative_bias": "encoder.relative_attention_bias",
    **roberta.HEAD_NAMES,
}
# Transformers fixes these, whatever the config says.
_FIRST_POSITION = 2
_BUCKETS = 32
_MAX_DISTANCE = 128


def build(settings: Settings) -> Encoder:
    settings.require(relative_attention_num_buckets=_BUCKETS)
    buckets = tuple(map(_bucket, range(-_MAX_DISTANCE, _MAX_DISTANCE + 1)))
    bias = RelativeBias("model.relative_bias.weight", _BUCKETS, buckets)
    settings = settings.over(vocab_size=30527).replacing(type_vocab_size=0)
    return bert.build(settings, _NAMES, _FIRST_POSITION, bias)


def _bucket(offset: int) -> int:
    """Of a key so far after its query. Each side has 8 exact distances, then two buckets for each doubling.

    That is `2 + floor(2 * log2(distance))`, here in integers, since `log` differs between machines.
    """
    per_side = _BUCKETS // 2
    distance = abs(offset)
    bucket = distance if distance < per_side // 2 else (distance * distance).bit_length() + 1
    return min(bucket, per_side - 1) + (per_side if offset > 0 else 0)


FAMILIES = {"mpnet": Family(build, left_out=bert.left_out)}
