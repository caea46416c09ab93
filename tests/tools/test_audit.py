import asyncio
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from elinvar.tools.audit.plan import Plan
from elinvar.tools.audit.run import CHECKS, run_audit
from tests.support.server import run
from tests.support.stand_in import MARKUP, standing_in

NO_HURRY = 60
RECORD = Path(__file__).with_name("audit-format-1.json")
FAULTS = [
    ("crowd swerves", "crowd", "token 30 is ' swerve', not"),
    ("crowd drifts", "crowd", "the log-probability of token"),
    ("cache swerves", "cache", "token 30 is ' swerve', not"),
    ("ignores seeds", "seeds", "gave another text"),
    ("one seed", "seeds", "4 seeds gave only 1"),
    ("one default seed", "seeds", "without a seed gave only 1"),
    ("scoring drifts", "scoring", "the log-probability of token 0"),
    ("drops a chunk", "stream", "changed when it was streamed"),
    ("empty in a crowd", "empty", "empty in a crowd, but not alone"),
    ("no reason", "finish", "choice 1 has 0 finish reasons"),
    ("finishes twice", "finish", "choice 2 has 2 finish reasons"),
    ("always stop", "finish", "max_tokens cut says 'stop'"),
    ("always length", "finish", "'length' after 3 of 64 tokens"),
    ("fragile", "isolation", "cut off"),
]
LACKS = [("no echo", "scoring"), ("no cache", "cache"), ("bare", "scoring")]


def audit(*faults, checks=CHECKS, max_pause=NO_HURRY, **files):
    async def main():
        async with standing_in(*faults) as server:
            plan = Plan(checks, max_pause, **files)
            report = await run_audit(server.url, None, None, plan, lambda name: None)
            assert server.requests <= 150
            return report.findings

    return asyncio.run(main())


def command_against(faults, *flags):
    async def main():
        async with standing_in(*faults) as server:
            return await asyncio.to_thread(run, "audit", server.url, *flags)

    return asyncio.run(main())


def named(verdict, findings):
    return [name for name, finding in findings.items() if finding.verdict == verdict]


@pytest.fixture(scope="module")
def audited():
    """The findings for each fault and lack. An audit mostly waits, so several run together."""
    names = [case[0] for case in FAULTS + LACKS] + ["bare, crowd swerves"]
    with ThreadPoolExecutor(9) as pool:
        findings = pool.map(lambda name: audit(*name.split(", ")), names)
        return dict(zip(names, findings, strict=True))


def test_a_sound_server_passes_every_check():
    assert named("pass", audit()) == list(CHECKS)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "check", "evidence"), FAULTS)
def test_a_fault_fails_its_check_and_no_other(audited, fault, check, evidence):
    findings = audited[fault]
    assert named("fail", findings) == [check]
    assert evidence in findings[check].evidence
    assert findings[check].request.body["model"] == "toy"


def test_a_drift_in_the_last_digits_fails():
    assert "the log-probability of token" in audit("crowd drifts", checks=["crowd"])["crowd"].evidence


def test_a_server_that_stalls_fails_the_pause():
    assert named("fail", audit("stalls", checks=["pause"], max_pause=0.5)) == ["pause"]


@pytest.mark.slow
@pytest.mark.parametrize(("lack", "check"), LACKS)
def test_a_missing_feature_is_no_failure(audited, lack, check):
    findings = audited[lack]
    assert (named("cannot tell", findings), named("fail", findings)) == ([check], [])


@pytest.mark.slow
def test_without_log_probabilities_the_first_character_is_named(audited):
    assert "the text at character 151 is 'swerve" in audited["bare, crowd swerves"]["crowd"].evidence


def test_a_server_that_dies_fails_one_check_and_leaves_the_rest_inconclusive():
    findings = audit("dies")
    assert named("fail", findings) == ["cache"]
    assert named("cannot tell", findings) == list(CHECKS)[2:]


def test_a_record_holds_a_server_to_its_answers(tmp_path):
    record = tmp_path / "record.json"
    audit(checks=[], save=record)
    assert named("pass", audit(checks=[], against=record)) == ["record"]
    finding = audit("other weights", checks=[], against=record)["record"]
    assert finding.evidence.startswith("6 of 12 answers differ")
    assert (finding.difference.position, finding.difference.found) == (30, " swerve")


def test_a_failure_exits_with_1_and_gives_a_command_that_works():
    async def main():
        async with standing_in("one seed") as server:
            done = await asyncio.to_thread(run, "audit", server.url, "--check", "seeds", "--json")
            (check,) = json.loads(done.stdout)["checks"]
            command = check["curl"] + " --silent --noproxy '*'"
            return done, check, await asyncio.to_thread(subprocess.check_output, command, shell=True)

    done, check, output = asyncio.run(main())
    assert (done.returncode, check["check"], check["verdict"]) == (1, "seeds", "fail")
    assert json.loads(output)["usage"]["completion_tokens"] == check["request"]["body"]["max_tokens"]


def test_what_a_server_says_stays_text():
    done = command_against(["markup", "crowd swerves"], "--check", "crowd")
    assert done.returncode == 1
    assert "\x1b" not in done.stdout
    assert done.stdout.count(repr(MARKUP)[1:-1]) == 2


def test_no_server_exits_with_2():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run("audit", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot be reached" in done.stderr


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--save", "precious", "exists already"),
        ("--against", "precious", "is not an audit record"),
        ("--against", '{"elinvar_audit": 3}', "is in format 3"),
        ("--against", RECORD.read_text().replace("/v1/chat/completions", "/admin"), "is not an audit record"),
    ],
    ids=["taken", "not JSON", "newer", "another route"],
)
def test_an_unusable_file_exits_with_2_and_is_left_alone(tmp_path, flag, content, message):
    path = tmp_path / "record.json"
    path.write_text(content)
    done = command_against([], flag, path)
    assert (done.returncode, path.read_text()) == (2, content)
    assert message in done.stderr


@pytest.mark.slow
def test_elinvar_passes_and_still_gives_the_answers_of_a_format_1_record(small_server):
    done = run("audit", small_server.url, "--against", RECORD, "--max-pause", NO_HURRY, "--json")
    verdicts = {check["check"]: check["verdict"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, verdicts) == (0, dict.fromkeys(["record", *CHECKS], "pass"))
