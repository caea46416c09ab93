"""Who gets which items, in the C++ thread pool alone."""

import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[3] / "csrc"


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "check"
    sources = [Path(__file__).with_name("thread_pool_check.cpp"), CSRC / "runtime/thread_pool.cpp", CSRC / "runtime/teams.cpp"]
    subprocess.run(["c++", "-std=c++20", "-pthread", "-I", CSRC, *sources, "-o", program], check=True)
    return program


@pytest.mark.slow
@pytest.mark.parametrize("teams", ["2", "7", "3 3", "5 1 2", "2 2 2 2"])
def test_items_run_once_near_their_weights_and_wait_for_no_slow_thread(check, teams):
    printed = subprocess.check_output([check, *teams.split()], text=True, timeout=120)
    found = dict(map(str.split, printed.splitlines()))
    assert found == {"miscounted": "0", "slow_caller": "1", "slow_worker": "1", "remote": "0"}
