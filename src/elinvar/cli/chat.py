"""elinvar chat"""

import contextlib
import sys
from dataclasses import asdict
from typing import Any

from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags
from elinvar.cli.terminal import print_answer
from elinvar.errors import ElinvarError
from elinvar.llm import LLM
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.sampling.params import SamplingParams

# The API's defaults sample the raw distribution, whose tail makes a small model ramble.
_CHAT_DEFAULTS: dict[str, Any] = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}


def chat(
    model: str = DEFAULT_MODEL,
    *,
    system: str | None = None,
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Talk to a model in the terminal.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
        system: A system message to begin with.
    """
    engine = engine or EngineOptions()
    defaults = {} if engine.generation_config else _CHAT_DEFAULTS
    settings = defaults | (sampling or Sampling()).given()
    SamplingParams(**settings)  # A bad flag should not have to wait for the model.
    llm = LLM(model, **asdict(engine))
    params = llm.sampling_params(**settings)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` editing and history.

    shown = ", ".join(f"{name} {getattr(params, name)}" for name in _CHAT_DEFAULTS | settings)
    _note(f"{model} with {shown}\nCtrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    while (line := _ask()) not in (None, "/exit", "/quit"):
        if line == "/clear":
            history = opening
        elif line:
            history = _take_turn(llm, params, history, line)


def _take_turn(
    llm: LLM, params: SamplingParams, history: list[dict[str, str]], line: str
) -> list[dict[str, str]]:
    """Prints the answer to a line, and returns the history with both, unless there was no answer."""
    asked = [*history, {"role": "user", "content": line}]
    pieces: list[str] = []
    try:
        _note(print_answer(llm.stream_chat(asked, params), pieces))
    except KeyboardInterrupt:
        _note("[stopped]")
    except ElinvarError as error:
        _note(f"[{error}; /clear starts again]")
    return [*asked, {"role": "assistant", "content": "".join(pieces)}] if pieces else history


def _ask() -> str | None:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _note(text: str) -> None:
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr)
