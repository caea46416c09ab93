"""The fields that vLLM adds to the bodies of OpenAI, Cohere and Jina, and has in its own."""

from typing import ClassVar, Literal, TypedDict, TypeVar

from elinvar.errors import RequestError
from elinvar.frontend.pooling.options import PairOptions
from elinvar.sampling import checks
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.text.frames import Side

_Body = TypeVar("_Body", bound=ModelBody)

FIELD_NAMES = {"max_document_tokens": "max_tokens_per_doc", "max_query_tokens": "max_tokens_per_query"}
"""By the input pipeline's names."""


def read_body(served: ServedModel, kind: type[_Body], data: Data) -> _Body:
    body = parse(served, kind, data)
    served.check_name(body.model)
    body.refuse_unsupported()
    return body


def checked_top_n(top_n: int | None) -> int | None:
    """0 stands for all, as in vLLM."""
    return checks.integer("top_n", top_n, 1) if top_n else None


class TextSettings(TypedDict):
    """Those of `TextOptions`."""

    prompt: str | None
    prompt_name: str | None
    truncate: Side | None
    max_tokens: int | None
    truncation_hint: str


class PoolingBody(ModelBody):
    UNSUPPORTED: ClassVar[Harmless] = {
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "padding": ("do_not_pad", False),
        "truncation_direction": ("right", "Right"),
    }

    prompt: str | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    """-1 stands for as many as fit."""
    truncation_side: Literal["left", "right"] | None = None
    truncate: bool | None = None
    truncation: bool | None = None
    """These two are Jina's, for embedding and for reranking."""
    use_activation: bool | None = None

    def text_settings(self, served: ServedModel, truncates_by_default: bool = False) -> TextSettings:
        flags = [flag for flag in (self.truncate, self.truncation) if flag is not None]
        truncates = all(flags) if flags else truncates_by_default
        max_tokens = None
        if self.truncate_prompt_tokens is not None:
            if not all(flags):
                raise RequestError("truncate_prompt_tokens", "cannot be given if truncation is turned off")
            truncates = True
            if self.truncate_prompt_tokens != -1:
                asked = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
                max_tokens = min(asked, served.info.max_model_len)
        return TextSettings(
            prompt=self.prompt,
            prompt_name=self.prompt_name,
            truncate=(self.truncation_side or "right") if truncates else None,
            max_tokens=max_tokens,
            truncation_hint="set truncate_prompt_tokens to -1 to keep its start",
        )


class PairBody(PoolingBody):
    UNSUPPORTED: ClassVar[Harmless] = PoolingBody.UNSUPPORTED | {
        "activation": (True,),
        "softmax": (True,),
        "raw_scores": (False,),
    }

    instruction: str | None = None
    """Another name for `prompt`."""
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    """For both, 0 stands for no limit."""

    def text_settings(self, served: ServedModel, truncates_by_default: bool = False) -> TextSettings:
        settings = super().text_settings(served, truncates_by_default)
        if self.instruction is not None:
            if self.prompt is not None:
                raise RequestError("instruction", "cannot be combined with prompt")
            settings["prompt"] = self.instruction
        return settings

    def pair_options(
        self, served: ServedModel, sigmoid: bool | None, truncates_by_default: bool = False
    ) -> PairOptions:
        """`sigmoid` is the protocol's, unless the body turns the activation off."""
        return PairOptions(
            **self.text_settings(served, truncates_by_default),
            sigmoid=False if self.use_activation is False else sigmoid,
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
        )
