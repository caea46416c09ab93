"""EmbeddingGemma: Gemma 3's layers, in which a token sees those on both sides."""

from elinvar.model.encoder import Encoder
from elinvar.model.families import gemma3
from elinvar.model.families.family import Family
from elinvar.model.gguf import encoders
from elinvar.model.layers import SelfAttention, Sublayer
from elinvar.model.layers.encoder_attention import EncoderSelfAttention
from elinvar.model.layers.encoder_sublayer import EncoderSublayer
from elinvar.model.settings import Settings


def build(settings: Settings) -> Encoder:
    decoder = gemma3.build(settings.replacing(use_bidirectional_attention=False))
    return Encoder(
        embedding=decoder.embedding,
        layers=[(_two_way(attention), _two_way(mlp)) for attention, mlp in decoder.layers],
        norm=decoder.norm,
        max_positions=decoder.max_positions,
    )


def _two_way(sublayer: Sublayer) -> EncoderSublayer:
    mixer = sublayer.mixer
    if isinstance(mixer, SelfAttention):
        mixer = EncoderSelfAttention(
            hidden_size=mixer.hidden_size,
            heads=mixer.heads,
            kv_heads=mixer.kv_heads,
            head_dim=mixer.head_dim,
            rotary=mixer.rotary,
            reach=mixer.window // 2 if mixer.window else None,  # The config's window spans both sides.
            scale=mixer.scale,
            bias=mixer.qkv_bias,
            qk_norms=mixer.qk_norms,
        )
    return EncoderSublayer(mixer, norm=sublayer.norm, post_norm=sublayer.post_norm)


FAMILIES = {"gemma3_text": Family(build, gguf=encoders.embedding_gemma(gemma3.GGUF))}
