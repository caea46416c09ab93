"""elinvar compat: another server's command line, translated and run."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import cyclopts

from elinvar.cli.compat import jetstream, ollama, tgi
from elinvar.cli.compat.translation import Translation

app = cyclopts.App(
    name="compat", help="Serve from another server's command line. --dry-run only prints the translation."
)

_Arguments = Annotated[str, cyclopts.Parameter(allow_leading_hyphen=True)]


@app.command(name="tgi", version_flags=())
def like_tgi(*arguments: _Arguments) -> None:
    """Take text-generation-launcher's flags and environment variables."""
    _run(tgi.translate, arguments)


@app.command(name="jetstream", version_flags=())
def like_jetstream(*arguments: _Arguments) -> None:
    """Take the flags of jetstream-pytorch's run_server.py and run_server_with_ray.py."""
    _run(jetstream.translate, arguments)


@app.command(name="ollama", version_flags=())
def like_ollama(*arguments: _Arguments) -> None:
    """Take Ollama's port and OLLAMA_* variables.

    Args:
        arguments: The models, each as MODEL or NAME=MODEL, and then any flags of `elinvar serve`.
    """
    _run(ollama.translate, arguments)


def _run(translate: Callable[[Sequence[str]], Translation], arguments: Sequence[str]) -> None:
    dry_run = "--dry-run" in arguments
    translation = translate([word for word in arguments if word != "--dry-run"])
    for note in translation.notes:
        print(note, file=sys.stderr)
    print(
        shlex.join(["elinvar", "serve", *translation.arguments]),
        file=sys.stdout if dry_run else sys.stderr,
        flush=True,
    )
    if not dry_run:
        # Secrets go through the environment, so they are neither printed nor shown by `ps`.
        command = [sys.executable, "-P", "-m", "elinvar", "serve", *translation.arguments]
        os.execve(sys.executable, command, os.environ | translation.environment)
