"""The CPU back end, over the C++ kernels."""

from elinvar.backend.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
