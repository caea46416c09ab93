"""What a caller asks of its texts, in no protocol's words."""

from dataclasses import dataclass

from elinvar.text.frames import Side


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """How texts become tokens. `renamed_fields` gives errors a protocol's names for these."""

    prompt: str | None = None
    """A text to put before each, in place of the model's default prompt."""
    prompt_name: str | None = None
    """Or the name of one of the model's."""
    truncate: Side | None = None
    """The side on which an input that is too long loses tokens. Without one, it is refused."""
    max_tokens: int | None = None
    """A limit below the model's, special tokens included."""
    truncation_hint: str = "shorten it"
    """What the refusal of a long input tells its sender to do."""


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(TextOptions):
    dimensions: int | None = None
    normalize: bool | None = None
    """By default, as the model's files say."""
    add_special_tokens: bool = True


@dataclass(frozen=True, kw_only=True)
class PairOptions(TextOptions):
    sigmoid: bool | None = None
    """Whether scores are probabilities, and not logits. By default, as the model's files say."""
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    """Each keeps so many of its first tokens, whether or not the pair is too long."""
