"""OpenVINO GenAI with int8 weights, in an environment of its own. It is timed without HTTP."""

import json
import subprocess
import sys
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.machine import AVX2_ONLY, THREADS, work_path
from elinvar.checkpoint.locate import locate
from elinvar.tools.bench.prompts import Prompts
from elinvar.tools.bench.workloads import Load

RELEASE = "openvino-genai==2026.4.1"
SETTINGS = {
    "default": {},
    "f32, groups of 32": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32},
}
"""Which is faster depends on the processor and the workload, so all run, and the best counts."""
if AVX2_ONLY:
    # OpenVINO chooses bf16 and 8-bit inputs by the real processor, and then finds no AVX2 kernel.
    SETTINGS = {"f32": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}}


@contextmanager
def running(model: str, settings: dict[str, object]) -> Iterator[Callable[[Prompts, Load], float]]:
    """Yields a function that runs a load and returns its seconds."""
    properties = json.dumps(settings | {"INFERENCE_NUM_THREADS": THREADS})
    command = [
        *(["env", "ONEDNN_MAX_CPU_ISA=AVX2"] if AVX2_ONLY else []),
        _tool("python"),
        "-P",
        Path(__file__).with_name("openvino_driver.py"),
        _export(model),
        properties,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

        def run(prompts: Prompts, load: Load) -> float:
            batch = [prompts.take(load.input_tokens) for _ in range(load.requests)]
            print(json.dumps([batch, load.output_tokens]), file=driver.stdin, flush=True)
            return float(driver.stdout.readline())

        yield run


def _export(model: str) -> Path:
    folder = work_path(f"{Path(model).name}.openvino")
    if not (folder / "openvino_tokenizer.xml").exists():
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        command = [
            _tool("optimum-cli"),
            "export",
            "openvino",
            "--model",
            locate(model).path,
            *options,
            folder,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder


def _tool(name: str) -> Path:
    environment = work_path("openvino")
    tools, ready = environment / "bin", environment / "ready"
    if not ready.exists():
        venv.create(environment, with_pip=True)
        steps = [
            ["pip", "install", "--quiet", "torch==2.13.0", RELEASE, "optimum-intel", "nncf"],
            # The exporter does not need it, and fails if it was built for another torch.
            ["pip", "uninstall", "--quiet", "--yes", "torchvision"],
            ["opt_in_out", "--opt_out"],
        ]
        for tool, *arguments in steps:
            subprocess.run([tools / tool, *arguments], check=True, stdout=sys.stderr)
        ready.touch()
    return tools / name
