"""Where the device's time goes in decode and in prefill, by kernel.

Kernels may overlap, since one can start while it waits for the one before. So each is charged from the
end of the one before, or from its own start if that is later; the gap is then charged to it as idle.
"""

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import engines
from benchmarks.gpu.run import Run
from elinvar import LLM

Event = dict[str, Any]
"""Of a Chrome trace. Times are in microseconds."""

_SHOWN = 16
_NAME_WIDTH = 26


@dataclass
class _Cost:
    calls: int = 0
    busy: float = 0
    idle: float = 0


def profile_kernels(run: Run) -> None:
    llm = engines.load_for_timing(run)
    steps = run.sizes.steps // 2
    for batch in run.sizes.decodes[:2]:
        prompts = engines.random_prompts(run, batch)
        engines.generate(llm, prompts, 3)
        _report(run, f"A decode step after {batch}", _trace(llm, prompts, steps), steps)
    batch = run.sizes.prefills[0]
    engines.generate(llm, engines.random_prompts(run, batch), 1)
    _report(run, f"Prefill of {batch}", _trace(llm, engines.random_prompts(run, batch), 1), 1)


def _trace(llm: LLM, prompts: engines.Prompts, count: int) -> list[Event]:
    """The device's events in order. Without a device, PyTorch's operations stand for them."""
    on_gpu = engines.DEVICE == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        engines.generate(llm, prompts, count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if on_gpu else ("cpu_op",)
    return sorted((event for event in events if event.get("cat") in kinds), key=lambda event: event["ts"])


def _report(run: Run, title: str, events: list[Event], steps: int) -> None:
    if not events:
        raise RuntimeError("the profiler saw no kernel; it needs CUPTI")
    costs = _costs(events)
    busy = sum(cost.busy for cost in costs.values()) / steps
    idle = sum(cost.idle for cost in costs.values()) / steps
    run.say(f"{title}: {len(events) / steps:.0f} launches, {busy:,.0f} us busy and {idle:,.0f} us idle")
    run.say(f"  {'busy':>7} {'idle':>6} {'calls':>5} {'each':>7}  kernel, grid, and the kernel before it")
    for label, cost in sorted(costs.items(), key=lambda item: -item[1].busy - item[1].idle)[:_SHOWN]:
        run.say(
            f"  {cost.busy / steps:7.0f} {cost.idle / steps:6.0f} {cost.calls / steps:5.1f} "
            f"{cost.busy / cost.calls:7.1f}  {label}"
        )


def _costs(events: list[Event]) -> dict[str, _Cost]:
    """The kernel before tells apart two products that have the same grid."""
    costs: dict[str, _Cost] = defaultdict(_Cost)
    clock, before = events[0]["ts"], "nothing"
    for event in events:
        name = event["name"].removeprefix("void ").replace("at::native::", "")[:_NAME_WIDTH]
        grid = "×".join(map(str, event.get("args", {}).get("grid", ())))
        start = max(clock, event["ts"])
        end = max(start, event["ts"] + event["dur"])
        cost = costs[f"{name} [{grid}] after {before}"]
        cost.calls += 1
        cost.busy += end - start
        cost.idle += start - clock
        clock, before = end, name
    return costs
