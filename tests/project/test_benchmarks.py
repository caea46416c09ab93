"""The benchmarks still run. Their figures are not judged here."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks import embeddings
from tests.support import encoders

ROOT = Path(__file__).parents[2]
# The driver runs in OpenVINO's own environment.
MODULES = [
    module.name
    for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")
    if module.name != "benchmarks.peers.openvino_driver"
]


@pytest.mark.parametrize("module", MODULES)
def test_a_benchmark_imports_and_says_what_it_is(module):
    assert importlib.import_module(module).__doc__


@pytest.mark.slow
def test_a_baseline_gets_a_row_for_each_figure(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("ELINVAR_BENCHMARK_DIR", str(tmp_path))
    command = [sys.executable, "-m", "benchmarks.baseline", Path(sys.executable).with_name("elinvar")]
    flags = ["--model", tiny_model, "--formats", "int8", "--rounds", "2"]
    printed = subprocess.check_output([*command, *flags], cwd=ROOT, text=True)
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| int8")]
    assert [row[1].split(",")[0] for row in rows] == [
        "solo",
        "prefill",
        "crowd",
        "peak memory",
        "seconds to start",
    ]
    assert all(float(row[4]) > 0 for row in rows)


@pytest.mark.slow
def test_the_hosts_time_gets_a_row_for_each_kind_of_step():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.host", "--sequences", "3", "--steps", "5"]
    rows = [line.split(" | ") for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()]
    assert len(rows[2:]) == 6
    assert all(float(row[2]) > 0 and float(row[3]) > 0 for row in rows[2:])


@pytest.mark.slow
def test_embeddings_get_a_row_for_each_engine(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ELINVAR_BENCHMARK_DIR", str(tmp_path))
    model = encoders.write_embedder(tmp_path / "model")
    engines = ["elinvar-int8", "elinvar-http"]
    flags = ["--model", str(model), "--texts", "4", "--rounds", "1", "--engines", *engines]
    monkeypatch.setattr(sys, "argv", ["embeddings", *flags])
    embeddings.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == engines
    assert all(float(row[3].replace(",", "")) > 0 for row in rows)
    assert [row[7] for row in rows] == ["no", "no"]
