"""An audit's report, for people and for programs."""

import dataclasses
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from elinvar.tools.audit.run import Report

_COLOURS = {"pass": "green", "fail": "bold red", "cannot tell": "yellow"}
_LONGEST_COMMAND = 1000


def as_json(report: Report, has_key: bool) -> dict[str, Any]:
    checks = [
        {
            "check": name,
            **dataclasses.asdict(finding),
            "curl": finding.request and finding.request.as_curl(report.url, has_key),
        }
        for name, finding in report.findings.items()
    ]
    return {"url": report.url, "model": report.model, "checks": checks}


def print_table(report: Report, has_key: bool) -> None:
    table = Table("check", "result", title=Text(f"{report.model!r} at {report.url}"))
    table.add_column("evidence", overflow="fold")
    for name, finding in report.findings.items():
        table.add_row(name, Text(finding.verdict, _COLOURS[finding.verdict]), Text(finding.evidence))
    Console().print(table)
    for name, finding in report.findings.items():
        if finding.request:
            command = finding.request.as_curl(report.url, has_key)
            print(f"\nThe request that failed {name} (--check {name} repeats the whole check):")
            print(command if len(command) <= _LONGEST_COMMAND else "It is long; --json gives it.")
