"""The audit of embedders and rerankers."""

import asyncio
import json
from pathlib import Path

import pytest

from elinvar.tools.audit.plan import Plan
from elinvar.tools.audit.run import run_audit
from tests.support.pooling_stand_in import pooling_stand_in

ANSWERS_RECORD = Path(__file__).with_name("audit-format-1.json")
RECORD = Path(__file__).with_name("audit-format-2.json")


def audit(task, *faults, checks=None, **files):
    async def main():
        async with pooling_stand_in(task, *faults) as server:
            report = await run_audit(server.url, None, None, Plan(checks, 60, **files), lambda name: None)
            assert server.requests <= 150
            return report.findings

    return asyncio.run(main())


def verdicts(findings):
    return {name: finding.verdict for name, finding in findings.items()}


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_sound_server_passes_the_checks_for_its_task(task):
    assert verdicts(audit(task)) == {"batch": "pass", "order": "pass", "load": "pass"}


@pytest.mark.parametrize(
    ("task", "fault", "failing", "evidence"),
    [
        ("embed", "pads", ["batch"], "vectors changed in a batch"),
        ("embed", "first row", ["batch", "order"], "dimension 2 is"),
        ("rerank", "merges requests", ["load"], "the score is"),
        ("rerank", "loses texts", ["batch", "order", "load"], "exactly one result for each of 12"),
    ],
)
def test_a_fault_in_the_last_bit_fails(task, fault, failing, evidence):
    findings = audit(task, fault)
    assert [name for name, verdict in verdicts(findings).items() if verdict == "fail"] == failing
    assert evidence in findings[failing[-1]].evidence
    assert findings[failing[-1]].request.body["model"] == "toy"


def test_what_proves_nothing_is_no_pass():
    findings = audit("embed", "constant", checks=["seeds", "order"])
    assert verdicts(findings) == {"seeds": "cannot tell", "order": "cannot tell"}


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_record_holds_a_server_to_its_bits_and_not_to_its_digits(task, tmp_path):
    record = tmp_path / "record.json"
    audit(task, checks=[], save=record)
    assert json.loads(record.read_text())["elinvar_audit"] == 2
    assert verdicts(audit(task, "few digits", checks=[], against=record)) == {"record": "pass"}
    assert audit(task, "other weights", checks=[], against=record)["record"].evidence.startswith("12 of 12")


def test_stored_records_open_and_one_of_another_kind_fails():
    assert verdicts(audit("embed", checks=[], against=RECORD)) == {"record": "pass"}
    assert verdicts(audit("rerank", checks=[], against=RECORD)) == {"record": "fail"}
    assert "another kind of model" in audit("embed", checks=[], against=ANSWERS_RECORD)["record"].evidence
