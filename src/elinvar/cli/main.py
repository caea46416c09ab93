"""The `elinvar` command."""

import io
import logging
import os
import sys
from functools import partial

import cyclopts

import elinvar
from elinvar.cli import compat
from elinvar.cli.audit import audit
from elinvar.cli.batch import batch
from elinvar.cli.bench import bench
from elinvar.cli.chat import chat
from elinvar.cli.convert import convert
from elinvar.cli.generate import generate, prompt_from_pipe
from elinvar.cli.hints import explain
from elinvar.cli.serve import serve
from elinvar.cli.terminal import escaped
from elinvar.errors import ElinvarError

_TEXT_VARIABLES = {
    f"ELINVAR_{name}" for name in ("PROMPT", "SYSTEM", "STOP", "REGEX", "CHOICE", "CHAT_TEMPLATE")
}

app = cyclopts.App(
    name="elinvar",
    help="Serve language models, with the same bits for a request whatever else is running.",
    help_epilogue="Every flag is also an environment variable: --max-num-seqs is ELINVAR_MAX_NUM_SEQS.",
    version=elinvar.__version__,
    config=(cyclopts.config.Env("ELINVAR_", command=False, show=False), prompt_from_pipe),
    default_parameter=cyclopts.Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)
# Each command imports its work when it runs, so that it loads only what it needs.
app.command(
    serve,
    help="Serve one or several models over HTTP.",
    usage="Usage: elinvar serve [[NAME=]MODEL ...] [OPTIONS]",
)
app.command(chat, help="Talk to a model in the terminal.")
app.command(generate, help="Print one answer.")
app.command(batch, help="Answer a file of requests, resumably.")
app.command(compat.app)
app.command(convert, help="Quantize and pack a model once, for quick starts.")
app.command(bench, help="Measure any OpenAI-compatible server.")
app.command(audit, help="Check any OpenAI-compatible server for answers that vary.")


def main() -> None:
    _clean_variables()
    # A model may write any character, whatever the locale can encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        try:
            app(error_formatter=partial(explain, app, sys.argv[1:]))
        finally:
            _flush_output()
    except ElinvarError as error:
        sys.exit(f"elinvar: {escaped(str(error))}")  # It may quote a model's files, or a server.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        pass  # The reader has had enough, as `head` does.
    except OSError as error:
        # Such as a full disk, under standard output or a temporary file.
        sys.exit(f"elinvar: {error}")


def _clean_variables() -> None:
    for name, value in list(os.environ.items()):
        if not name.startswith("ELINVAR_"):
            continue
        # Kubernetes describes a Service named elinvar in variables such as ELINVAR_PORT=tcp://10.0.0.1:80.
        if value.startswith(("tcp://", "udp://")):
            del os.environ[name]
        # A value from a file keeps its line's ending. One that may be a text, such as a prompt, is exact.
        elif name not in _TEXT_VARIABLES and value.strip():
            os.environ[name] = value.rstrip("\r\n")


def _flush_output() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        # Python would try again when it exits, and complain at length.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise
