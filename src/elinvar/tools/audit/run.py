"""Runs the checks, one after another."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from elinvar.tools.audit import disturbance, endings, sameness
from elinvar.tools.audit.findings import Finding, failed, inconclusive
from elinvar.tools.audit.plan import CheckName, Plan
from elinvar.tools.audit.probe import Probe
from elinvar.tools.audit.record import check_writable, compare_record, read_record, save_record
from elinvar.tools.openai_client import ServerError, connect

Check = Callable[[Probe], Awaitable[Finding]]

# Bad requests go last, since a fragile server may not survive them.
CHECKS: dict[CheckName, Check] = {
    "crowd": sameness.crowd,
    "cache": sameness.cache,
    "seeds": sameness.seeds,
    "scoring": sameness.scoring,
    "stream": sameness.stream,
    "empty": endings.empty,
    "finish": endings.finish,
    "pause": disturbance.pause,
    "isolation": disturbance.isolation,
}
_READ_TIMEOUT = 300


@dataclass
class Report:
    """Each check's finding on one server."""

    url: str
    model: str | None
    findings: dict[str, Finding] = field(default_factory=dict)

    @property
    def has_failure(self) -> bool:
        return any(finding.verdict == "fail" for finding in self.findings.values())


async def run_audit(
    url: str, model: str | None, api_key: str | None, plan: Plan, on_check: Callable[[str], None]
) -> Report:
    """Runs a plan's checks on a server, and tells `on_check` each one's name.

    Raises if the audit cannot begin. What goes wrong later is a finding.
    """
    checks: dict[str, Check] = {name: check for name, check in CHECKS.items() if name in plan.checks}
    if plan.against:
        checks = {"record": partial(compare_record, read_record(plan.against)), **checks}
    if plan.save:
        check_writable(plan.save)
    async with connect(url, model, api_key, _READ_TIMEOUT) as client:
        probe = Probe(client, plan.max_pause)
        report = Report(client.root, client.model)
        await probe.detect_dialect()
        if plan.save:
            on_check("saving")
            await save_record(probe, plan.save)
        alive = True
        for name, check in checks.items():
            on_check(name)
            try:
                finding = await check(probe) if alive else inconclusive("the server had stopped answering")
            except ServerError as error:
                finding = (
                    inconclusive(str(error)) if error.is_refusal else failed(str(error), probe.last_failed)
                )
                alive = await _still_answers(probe)
            report.findings[name] = finding
        return report


async def _still_answers(probe: Probe) -> bool:
    try:
        await probe.greet()
    except ServerError:
        return False
    return True
