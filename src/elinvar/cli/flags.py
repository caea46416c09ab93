"""Groups of flags that several commands share."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from elinvar.cli.schema_file import read_schema
from elinvar.errors import SetupError
from elinvar.request.options import EngineOptions

EngineFlags = Annotated[EngineOptions | None, Parameter(name="*", group="Engine")]


def only_adapter(engine: EngineOptions) -> str | None:
    """For a command that has no way to choose one."""
    if len(engine.adapters) > 1:
        raise SetupError("this command answers with one adapter; give --lora-modules once")
    return next(iter(engine.adapters), None)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float | None = None
    """0 always takes the likeliest token."""
    top_k: int | None = None
    """Keep this many of the likeliest tokens."""
    top_p: float | None = None
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Drop tokens less likely than this share of the likeliest."""
    typical_p: float | None = None
    """Keep this much probability, from the most typical tokens."""
    repetition_penalty: float | None = None
    """Shrinks the logits of tokens that have occurred by this factor."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token in the answer."""
    frequency_penalty: float | None = None
    """Subtracted from a token's logit for each time that it is in the answer."""
    logit_bias: dict[str, float] | None = None
    """Added to a token's logit, as in --logit-bias.198=-100."""
    json_schema: Annotated[str | None, Parameter(json_dict=False)] = None
    """The answer is JSON that fits this schema, given as JSON or as a file."""
    regex: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The whole answer matches this."""
    choice: Annotated[list[str] | None, Parameter(json_list=False)] = None
    """An answer that is allowed; may be repeated."""
    seed: int | None = None
    """Repeats an earlier answer."""
    max_tokens: int | None = None
    """The most tokens in an answer. By default, up to the context limit."""
    min_tokens: int | None = None
    """The fewest tokens in an answer."""
    stop: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, json_list=False)] = None
    """A string that ends the answer; may be repeated."""
    stop_token_ids: list[int] | None = None
    """A token that ends the answer; may be repeated."""
    ignore_eos: Annotated[bool | None, Parameter(negative=())] = None
    """Go on after the model's end token."""

    beam_width: int | None = None
    """Above 1, beam search replaces sampling."""
    length_penalty: float | None = None
    """A finished beam's log-probability is divided by its length to this power."""

    def given(self) -> dict[str, Any]:
        """The flags that were given, as arguments of `SamplingParams`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.json_schema:
            given["json_schema"] = read_schema(self.json_schema)
        if self.logit_bias:
            given["logit_bias"] = {
                int(key) if key.isdecimal() else key: bias for key, bias in self.logit_bias.items()
            }
        return given


SamplingFlags = Annotated[Sampling | None, Parameter(name="*", group="Sampling")]
