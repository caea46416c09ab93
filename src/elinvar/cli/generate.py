"""elinvar generate"""

import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags
from elinvar.cli.terminal import print_answer
from elinvar.llm import LLM
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.sampling.params import SamplingParams


def generate(
    model: str = DEFAULT_MODEL,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    chat: Annotated[bool, Parameter(negative=())] = False,
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Print one answer on standard output, and its seed and finish reason on standard error.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
        prompt: The text to continue; - reads it from standard input.
        chat: Send the prompt as a user's message, through the model's chat template.
    """
    given = (sampling or Sampling()).given()
    SamplingParams(**given)  # A bad flag should not have to wait for the model.
    text = sys.stdin.read() if prompt == "-" else prompt
    llm = LLM(model, **asdict(engine or EngineOptions()))
    params = llm.sampling_params(**given)
    events = (
        llm.stream_chat([{"role": "user", "content": text}], params) if chat else llm.stream(text, params)
    )
    print(print_answer(events, []), file=sys.stderr)
