"""The stages, the most important first."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Depth


@dataclass(frozen=True)
class Stage:
    function: str
    """By name, so that only the stage's own process imports PyTorch."""
    depth: Depth | None = None
    """The checkpoint that it reads."""
    spoils_process: bool = False
    """Whether it leaves behind what would change later stages' figures."""

    def load(self) -> Callable[[Run], None]:
        return pkgutil.resolve_name(f"benchmarks.gpu.{self.function}")


_FIRST = {
    "invariance": Stage("invariance:check_invariance", "shallow"),
    "agreement": Stage("agreement:check_agreement", "shallow"),
    "speed": Stage("speed:measure_bf16", "whole"),
    "transformers": Stage("peers:measure_transformers", "whole"),
    "vllm": Stage("peers:measure_vllm", "whole"),
}
_SECOND = {
    # Launches stay slower once the profiler has been attached.
    "profile": Stage("profiling:profile_kernels", "whole", spoils_process=True),
    "tests": Stage("suite:run_tests"),
    "int8": Stage("speed:measure_int8", "whole"),
    "int4": Stage("speed:measure_int4", "whole"),
    "long": Stage("long_prompt:check_long_prompt", "whole"),
    "serve": Stage("serving:check_serving", "whole"),
}
STAGES = _FIRST | _SECOND
PARTS = {"first": list(_FIRST), "second": list(_SECOND)}
