"""Compiles what real models launch, for a chip that need not be here, and prints what each kernel needs.

python -m tests.backend.cuda.compile_all 90 [llama gemma4 ...] [--kernels multiply ...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from elinvar.backend.base import BLOCK_SIZE, CacheShape, Capacity, Span
from elinvar.model.parallel import WHOLE
from tests.backend.cuda.real_shapes import CASES, HollowWeights, read_architecture

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
"""The most that one thread block may have."""
LARGEST_TILE = 256
BLOCKS = 256
"""In each pool."""
CAPACITY = Capacity(rows=8192, outputs=512, spans=256, context=BLOCKS * BLOCK_SIZE)
LIVE_BATCHES = [
    [(5000, 1)],
    [(40, 1)] * 3,
    [(700, 1)] * 100,
    [(0, 5)],
    [(0, 300), (0, 7), (3000, 1)],
    [(0, 512)] * 16,
    [(64, 333)] * 7,
]
"""Each span's position and tokens."""


def pretend(architecture):
    """Makes Triton, and what the back end decides as it is imported, see a chip of that architecture."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    capability = divmod(architecture, 10)
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: capability):
        import elinvar.backend.cuda.launching  # noqa: F401


def warm_program(case):
    """A model's program, after all the launches of a real start-up, and the shapes of its caches."""
    from elinvar.backend.cuda import cuda_graphs
    from elinvar.backend.cuda.matrix import upload
    from elinvar.backend.cuda.program import CudaProgram
    from elinvar.backend.ops import record

    model = read_architecture(case.config)
    forward = model.load(HollowWeights(case.format, lambda matrix: upload(matrix, "meta")), WHOLE, None)
    shapes = model.cache_shapes(case.kv_dtype, WHOLE, case.max_drafts)
    program = CudaProgram(torch.device("cpu"), record(forward, shapes), shapes, [BLOCKS] * len(shapes))
    with mock.patch.object(cuda_graphs, "capture", list):
        program.warm_up(CAPACITY._replace(samples=bool(shapes)))
    return program, shapes


def serve(program, shapes):
    """Makes the launches of steps with odd sizes and round ones. Their results are never computed."""
    from elinvar.backend.cuda import sampler

    def span(index, position, count):
        tables = [list(range(BLOCKS)) if isinstance(each, CacheShape) else [index, index] for each in shapes]
        return Span([0] * count, position if shapes else 0, 1, tables)

    program.cuda_graphs = None
    for batch in LIVE_BATCHES:
        spans = [span(index, *each) for index, each in enumerate(batch)]
        requests = sampler.warm_up_requests() * len(spans) if shapes else []
        with mock.patch.object(sampler, "decode"):
            program.step(spans, requests)


def resources(binary):
    """Registers for each thread, and the bytes of stack to which it spills."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def describe(kernel, binary, constants):
    registers, spills = resources(binary)
    ptx = binary.asm["ptx"]
    return {
        "kernel": kernel.__name__,
        "module": kernel.fn.__module__.partition(".kernels.")[2],
        "registers": registers,
        "spills": spills,
        "shared": binary.metadata.shared,
        "warps": binary.metadata.num_warps,
        "products": sorted(set(re.findall(r"tt\.dot .*: tensor<[\dx]+(\w+)> \*", binary.asm["ttir"]))),
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", ptx)),
        "float_atomics": bool(re.search(r"\b(atom|red|cp\.reduce)\.\S*\.b?f(16|32|64)", ptx)),
        "waits": "griddepcontrol.wait" in ptx,
        "fuses": binary.metadata.enable_fp_fusion,
        "constants": " ".join(f"{name}={value}" for name, value in constants.items() if value),
    }


def find_faults(found, architecture):
    may_spill = not found["products"] and not re.match("linear|attention|latent", found["module"])
    faults = {
        "too much shared memory": found["shared"] > SHARED_BYTES[architecture],
        "spills": found["spills"] and not may_spill,
        "float atomics": found["float_atomics"],
        "no tensor cores": set(found["products"]) - {"f32"} and not found["tensor_cores"],
        "does not wait for its inputs": architecture >= 90 and not found["waits"],
        "compiles after the warm-up": found["is_late"],
        "may fuse products into sums": found["fuses"],
    }
    return [fault for fault, is_found in faults.items() if is_found]


def is_width(parameter):
    """Whether a specialized parameter is a constant too large for a tile, such as a matrix's inputs."""
    kind, value = parameter
    return kind == "constexpr" and isinstance(value, int) and value > LARGEST_TILE


class Compiler:
    """Stands for `launching.launch`. Triton specializes each launch as ever, but does not run it."""

    def __init__(self, arguments):
        self.case = ""
        self.is_warm = False
        self.has_failed = False
        self._arguments = arguments
        self._variants = set()
        self._kinds = set()

    def __call__(self, kernel, grid, *arguments, **constants):
        from elinvar.backend.cuda import launching

        if self._arguments.kernels and kernel.__name__ not in self._arguments.kernels:
            return
        keywords = constants | launching.OPTIONS
        bind = kernel.device_caches[0][-1]
        _, parameters, options = bind(*arguments, **keywords)
        variant = repr((kernel.fn, parameters, options))
        if variant in self._variants:
            return
        self._variants.add(variant)
        kind = repr((kernel.fn, [each for each in parameters if not is_width(each)], options))
        if self._arguments.brief and kind in self._kinds and not self.is_warm:
            return
        self._kinds.add(kind)
        started = time.perf_counter()
        found = describe(kernel, kernel.run(*arguments, grid=grid, warmup=True, **keywords), constants)
        found |= {"case": self.case, "is_late": self.is_warm, "seconds": time.perf_counter() - started}
        self._print(found | {"faults": find_faults(found, self._arguments.architecture)})

    def _print(self, found):
        self.has_failed |= bool(found["faults"])
        line = (
            "{case:10} {kernel:20} {registers:3} registers {spills:4} B spilled {shared:6} B shared "
            "{warps:2} warps {seconds:4.1f} s".format(**found)
        )
        line += "".join(f"  FAULT: {fault}" for fault in found["faults"])
        if found["faults"] or self._arguments.verbose:
            line += f"\n    {found['constants']}"
        print(json.dumps(found) if self._arguments.json else line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architecture", type=int, choices=SHARED_BYTES)
    parser.add_argument("cases", nargs="*", help=f"by default, all: {' '.join(CASES)}")
    parser.add_argument("--kernels", nargs="+", help="compile only these")
    parser.add_argument("--brief", action="store_true", help="skip variants that differ only in widths")
    parser.add_argument("--verbose", action="store_true", help="show each kernel's constants")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each kernel")
    arguments = parser.parse_args()
    pretend(arguments.architecture)
    from elinvar.backend.cuda import launching

    launching.launch = compiler = Compiler(arguments)
    for compiler.case in arguments.cases or CASES:
        try:
            compiler.is_warm = False
            program, shapes = warm_program(CASES[compiler.case])
            compiler.is_warm = True
            serve(program, shapes)
        except Exception:
            compiler.has_failed = True
            print(f"{compiler.case}: {traceback.format_exc(-2)}", file=sys.stderr)
    sys.exit(compiler.has_failed)


if __name__ == "__main__":
    main()
