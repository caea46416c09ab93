"""elinvar compat: another server's command line, translated and run."""

import os
import shlex
import sys
from typing import Annotated

import cyclopts

from elinvar.cli.compat import jetstream, tgi
from elinvar.cli.compat.translation import Translation

app = cyclopts.App(
    name="compat", help="Serve from another server's command line. --dry-run only prints the translation."
)

_Arguments = Annotated[str, cyclopts.Parameter(allow_leading_hyphen=True)]


@app.command(name="tgi", version_flags=())
def like_tgi(*arguments: _Arguments) -> None:
    """Take text-generation-launcher's flags and environment variables."""
    _run(tgi.translate([word for word in arguments if word != "--dry-run"]), "--dry-run" in arguments)


@app.command(name="jetstream", version_flags=())
def like_jetstream(*arguments: _Arguments) -> None:
    """Take the flags of jetstream-pytorch's run_server.py and run_server_with_ray.py."""
    _run(jetstream.translate([word for word in arguments if word != "--dry-run"]), "--dry-run" in arguments)


def _run(translation: Translation, dry_run: bool) -> None:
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
