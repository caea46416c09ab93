"""What a check concludes."""

from dataclasses import dataclass
from typing import Literal

from elinvar.tools.audit.answers import Difference
from elinvar.tools.audit.probe import Request


@dataclass
class Finding:
    verdict: Literal["pass", "fail", "cannot tell"]
    evidence: str
    request: Request | None = None
    """The request that showed the fault."""
    difference: Difference | None = None


def passed(evidence: str) -> Finding:
    return Finding("pass", evidence)


def failed(evidence: str, request: Request | None, difference: Difference | None = None) -> Finding:
    return Finding("fail", f"{evidence}: {difference}" if difference else evidence, request, difference)


def inconclusive(evidence: str) -> Finding:
    return Finding("cannot tell", evidence)
