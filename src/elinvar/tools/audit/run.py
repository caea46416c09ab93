"""Runs the checks, one after another."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from elinvar.tools.audit import disturbance, endings, pooling, sameness
from elinvar.tools.audit.findings import Finding, failed, inconclusive
from elinvar.tools.audit.plan import GenerationCheck, Plan, PoolingCheck
from elinvar.tools.audit.pooling_probe import PoolingProbe
from elinvar.tools.audit.probe import Probe
from elinvar.tools.audit.record import check_writable, compare_record, read_record, save_record
from elinvar.tools.openai_client import Client, ServerError, connect

Check = Callable[[], Awaitable[Finding]]

# Bad requests go last, since a fragile server may not survive them.
CHECKS: dict[GenerationCheck, Callable[[Probe], Awaitable[Finding]]] = {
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
POOLING_CHECKS: dict[PoolingCheck, Callable[[PoolingProbe], Awaitable[Finding]]] = {
    "batch": pooling.batch,
    "order": pooling.order,
    "load": pooling.load,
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
    record = read_record(plan.against) if plan.against else None
    if plan.save:
        check_writable(plan.save)
    async with connect(url, model, api_key, _READ_TIMEOUT) as client:
        probe = await _probe_for(client, plan)
        report = Report(client.root, client.model)
        checks = _checks(probe, plan)
        if record:
            checks = {"record": partial(compare_record, record, probe), **checks}
        if plan.save:
            on_check("saving")
            await save_record(probe, plan.save)
        alive = True
        for name, check in checks.items():
            on_check(name)
            try:
                finding = await check() if alive else inconclusive("the server had stopped answering")
            except ServerError as error:
                finding = (
                    inconclusive(str(error)) if error.is_refusal else failed(str(error), probe.last_failed)
                )
                alive = await _still_answers(probe)
            report.findings[name] = finding
        return report


async def _probe_for(client: Client, plan: Plan) -> Probe | PoolingProbe:
    """Finds out what the model does, by trying."""
    probe = Probe(client, plan.max_pause)
    wants_pooling = bool(plan.checks) and all(name in POOLING_CHECKS for name in plan.checks or ())
    # Some servers also embed with a model that generates.
    if wants_pooling and (pooling_probe := await PoolingProbe.detect(client)):
        return pooling_probe
    try:
        await probe.detect_dialect()
    except ServerError as error:
        if error.status is not None and (pooling_probe := await PoolingProbe.detect(client)):
            return pooling_probe
        raise
    return probe


def _checks(probe: Probe | PoolingProbe, plan: Plan) -> dict[str, Check]:
    """The plan's checks, in order. One that is for another kind of model says so."""
    suitable: dict[str, Check]
    if isinstance(probe, Probe):
        suitable = {name: partial(check, probe) for name, check in CHECKS.items()}
        others = "embeds or reranks"
    else:
        suitable = {name: partial(check, probe) for name, check in POOLING_CHECKS.items()}
        others = "generates"
    if plan.checks is None:
        return suitable

    async def unsuitable() -> Finding:
        return inconclusive(f"it is for a model that {others}; choose one with --model")

    return {
        name: suitable.get(name, unsuitable) for name in (*CHECKS, *POOLING_CHECKS) if name in plan.checks
    }


async def _still_answers(probe: Probe | PoolingProbe) -> bool:
    try:
        await probe.greet()
    except ServerError:
        return False
    return True
