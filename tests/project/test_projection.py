"""The profile, and the projection that is made of it."""

import sys

import pytest

from benchmarks import projection
from benchmarks.core_model import Machine, finish_times, project
from elinvar import LLM, SamplingParams
from elinvar.backend.cpu.profile import Region


def test_a_free_thread_takes_tasks_from_the_end_of_anothers_run():
    assert finish_times([7, 1, 2, 1, 1, 1], [1, 1]) == [7, 6]
    assert finish_times([1] * 6, [1, 0.5]) == [4, 4]
    assert finish_times([3], [1, 1, 1]) == [3, 0, 0]


def test_bandwidth_slows_only_the_threads_that_exceed_it_together():
    region = Region("linear", 0, serial=1, bytes=80, tasks=[2, 2, 4])
    # Each thread reads 10 a second. Three get half of that for two seconds' work, and then one gets all.
    found = project(region, Machine([1, 1, 1], bandwidth=15, barrier=0.5))
    assert (found.alone, found.computing, found.seconds) == (9, 5.5, 7.5)


def test_a_profile_has_each_step_and_changes_no_bit(tiny_model):
    llm = LLM(tiny_model, enable_prefix_caching=False)
    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=1)
    expected = llm.generate([5, 6, 7], params)
    with llm._engine.program.profiling(32):
        assert llm.generate([5, 6, 7], params) == expected

    steps = projection.profile_steps(llm, projection.Workload("decode", [5, 6, 7], params), 32)
    assert all(any(region.bytes for region in step) for step in steps)
    assert len(steps) == projection.DECODED_TOKENS
    assert {(step[0].node, step[-1].op) for step in steps} == {(0, "sample")}


def test_a_few_layers_stand_for_the_real_depth():
    ops = ["embed", *["linear", "attention", "norm"] * 3, "sample"]
    step = [Region(op, node, 0, 0, []) for node, op in enumerate(ops)]
    counted = list(projection.at_full_depth(step, projection.Shape({"num_hidden_layers": 32}, 2)))
    counts = {op: sum(count for region, count in counted if region.op == op) for op in ops}
    assert counts == {"embed": 1, "linear": 32, "attention": 32, "norm": 32, "sample": 1}


@pytest.mark.slow
def test_the_command_calls_its_figures_a_projection(tiny_model, monkeypatch, capsys):
    flags = ["--context", "100", "--machines", "4:50", "2+4x0.5:50", "--regions", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["projection", str(tiny_model), *flags])
    projection.main()
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith(f"| {tiny_model}")]
    assert lines[0].startswith("A projection, not a measurement")
    assert [row[1:3] for row in rows] == [
        [workload, threads] for workload in ("prefill", "decode") for threads in ("4", "2+4x0.5")
    ]
    assert all(float(row[4].replace(",", "")) > 0 for row in rows)
