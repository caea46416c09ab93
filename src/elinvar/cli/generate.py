"""elinvar generate"""

import os
import select
import stat
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import App, ArgumentCollection, Parameter, Token

from elinvar.checkpoint.folder import decode_text
from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags, only_adapter
from elinvar.cli.terminal import note, print_answer
from elinvar.errors import SetupError
from elinvar.llm import LLM
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.sampling.params import SamplingParams

# Programs often pass on a pipe that nobody ever writes to or closes.
_PIPE_SECONDS = 3


def generate(
    model: str = DEFAULT_MODEL,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    chat: Annotated[bool, Parameter(negative=())] = False,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    stdin: bool | None = None,
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Print one answer on standard output, and its seed and finish reason on standard error.

    Args:
        model: A Hugging Face id, a folder or a GGUF file, or a LoRA adapter.
        prompt: The text to continue; - reads it from standard input. Piped text goes before it,
            and needs no --prompt.
        chat: Send the prompt as a user's message, through the model's chat template.
        system: A system message. It implies --chat.
        stdin: Wait for piped text however long it takes, or never read it.
    """
    given = (sampling or Sampling()).given()
    SamplingParams(**given)  # A bad flag should not have to wait for the model.
    text = _whole_prompt(prompt, stdin)
    engine = engine or EngineOptions()
    adapter = only_adapter(engine)
    llm = LLM(model, **asdict(engine))
    params = llm.sampling_params(**given)
    if chat or system:
        opening = [{"role": "system", "content": system}] if system else []
        events = llm.stream_chat([*opening, {"role": "user", "content": text}], params, adapter=adapter)
    else:
        events = llm.stream(text, params, adapter=adapter)
    print(print_answer(events, []), file=sys.stderr)


def prompt_from_pipe(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """A source of flags for Cyclopts: piped text stands for `--prompt -`."""
    if tuple(commands) == ("generate",) and _is_piped() and not arguments["--prompt"].tokens:
        arguments["--prompt"].append(Token(keyword="--prompt", value="-", source="standard input"))


def _whole_prompt(prompt: str, use_stdin: bool | None) -> str:
    if prompt == "-":
        text = "" if use_stdin is False else _read_stdin()
        if not text:
            raise SetupError("there is no prompt; give --prompt TEXT, or pipe a text in")
        return text
    if use_stdin is None:
        use_stdin = _is_piped() and _begins_soon()
    piped = _read_stdin().rstrip("\r\n") if use_stdin else ""
    return "\n\n".join(part for part in (piped, prompt) if part)


def _is_piped() -> bool:
    """A terminal is a device, and so is what nohup leaves, which cannot be read."""
    try:
        return sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except OSError:
        return False


def _begins_soon() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], _PIPE_SECONDS)
    if not readable:
        note(
            f"Standard input had nothing within {_PIPE_SECONDS} seconds, and is not used. "
            "--stdin waits for it, and --no-stdin does not wait at all."
        )
    return bool(readable)


def _read_stdin() -> str:
    return decode_text(Path("standard input"), sys.stdin.buffer.read()) if sys.stdin else ""
