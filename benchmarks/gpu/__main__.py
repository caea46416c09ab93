"""Checks and measures the CUDA back end on this machine's GPU, with the most important results first.

It needs no network, and writes random checkpoints of Llama 3 8B's shape (20 GB) to
ELINVAR_BENCHMARK_DIR. The exit status is 1 if any stage fails; speed alone fails none.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import REAL, TINY
from benchmarks.gpu.stages import PARTS, STAGES
from benchmarks.gpu.worker import Worker
from benchmarks.machine import work_path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/check-gpu",
        description=__doc__,
        epilog="\n".join(f"The {part} part: {' '.join(names)}" for part, names in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", nargs="?", type=Path, help="where results are written as they come")
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=[*PARTS, *STAGES],
        default=list(PARTS),
        metavar="NAME",
        help="the stages or parts to run, in this order",
    )
    parser.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="after which a stage counts as failed"
    )
    parser.add_argument("--tiny", action="store_true", help="check the script itself; this needs no GPU")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    names = [name for given in arguments.stages for name in PARTS.get(given, [given])]
    has_driver = os.path.exists("/dev/nvidiactl")
    if not has_driver and not arguments.tiny:
        sys.exit("This machine has no NVIDIA driver; --tiny checks the script in Triton's interpreter")
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0" if has_driver else "1"}
    folder = arguments.folder or work_path("gpu-results")
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder, TINY if arguments.tiny else REAL)

    failed = []
    started = time.perf_counter()
    with Worker(run, arguments.timeout) as worker, ThreadPoolExecutor(1) as writer:
        # Later stages' checkpoints are written while the first stage compiles.
        depths = dict.fromkeys(STAGES[name].depth for name in names)
        written = {depth: writer.submit(run.sizes.write_model, depth) for depth in depths if depth}
        for name in names:
            stage = STAGES[name]
            if stage.depth:
                written[stage.depth].exception()  # Waits. The stage raises a failure again.
            run.say(f"\n## {name}, at {time.perf_counter() - started:.0f} s")
            if not worker.passes(stage):
                failed.append(name)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Every stage passed"
    run.say(f"\n{verdict}, in {time.perf_counter() - started:.0f} s. The results are in {folder}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
