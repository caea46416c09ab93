"""elinvar audit"""

import json as json_text
import sys
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter, validators

from elinvar.errors import ElinvarError
from elinvar.tools.audit.plan import CheckName, Plan

_EXIT_FAILED = 1
_EXIT_NOT_RUN = 2


def audit(
    url: str,
    *,
    check: Annotated[list[CheckName] | None, Parameter(consume_multiple=True)] = None,
    model: str | None = None,
    api_key: str | None = None,
    max_pause: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 0.5,
    save: Path | None = None,
    against: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Check whether any OpenAI-compatible server's answers, vectors or scores depend on their neighbours.

    Exits with 0 when nothing fails, 1 when something does, and 2 when the audit cannot begin.

    Args:
        url: The server, such as http://127.0.0.1:8000.
        check: Which checks to run. By default, all for a model that generates, or that embeds or reranks.
        model: The model to ask for. By default, the first that generates, or else the first.
        api_key: Sent as a bearer token.
        max_pause: Seconds by which a long prompt may delay a stream's next token.
        save: Record 12 answers, vectors or scores in this new file.
        against: Also check that the server gives the answers that this file records.
        json: Print JSON instead of a table.
    """
    from rich.console import Console

    from elinvar.tools.audit.report import as_json, print_table
    from elinvar.tools.audit.run import run_audit

    plan = Plan(check or None, max_pause, save, against)
    try:
        with Console(stderr=True).status("Connecting") as status:
            report = uvloop.run(run_audit(url, model, api_key, plan, status.update))
    except ElinvarError as error:
        print(f"elinvar: {error}", file=sys.stderr)
        sys.exit(_EXIT_NOT_RUN)
    if json:
        print(json_text.dumps(as_json(report, bool(api_key)), indent=2))
    else:
        print_table(report, bool(api_key))
    if report.has_failure:
        sys.exit(_EXIT_FAILED)
