"""What a family's file gives the registry."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.encoder import Encoder
from elinvar.model.fingerprint import Describe, describe_v2
from elinvar.model.gguf import Gguf
from elinvar.model.settings import Settings

Build: TypeAlias = Callable[[Settings], Decoder]


class Family(NamedTuple):
    build: Callable[[Settings], Decoder | Encoder]
    describe: Describe = describe_v2
    """The description behind its fingerprints. It stays the one that it was released with."""
    gguf: Gguf | tuple[Gguf, ...] = ()
    left_out: Callable[[Settings], Iterable[str]] = lambda settings: ()
    """Globs for stored tensors that are knowingly not used, given the text model's settings."""
    quant_methods: tuple[str, ...] = ()
    """The values of `quantization_config.quant_method` whose weights it reads."""
    other_names: tuple[str, ...] = ()
    """Values of `model_type` in files that were released before Transformers named the family."""
    pair_template: str | None = None
    """What its rerankers were trained on, for those whose files have no template of a pair."""

    @property
    def ggufs(self) -> tuple[Gguf, ...]:
        return self.gguf if isinstance(self.gguf, tuple) else (self.gguf,)


def multimodal(build: Build, tied: bool = False) -> Build:
    """Builds a wrapper's text model. `tied` is the default, if neither's config says."""

    def build_text_model(settings: Settings) -> Decoder:
        if settings.get("text_config") is None:
            raise SetupError("text_config in config.json is missing")
        text = settings.section("text_config")
        is_tied = settings.flag("tie_word_embeddings", text.flag("tie_word_embeddings", tied))
        return build(text.replacing(tie_word_embeddings=is_tied))

    return build_text_model
