"""Chooses a back end, without importing the one that is not used."""

import importlib.util
import os
from typing import Literal, TypeAlias

from elinvar.backend.base import Backend
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.cuda.interpreter import is_interpreted
from elinvar.errors import SetupError

Device: TypeAlias = Literal["cpu", "cuda"]

_DRIVER = "/dev/nvidiactl"


def open_backend(device: Device | None, threads: int | None) -> Backend:
    if device != "cuda":
        return CpuBackend(threads)
    _require_extra()
    from elinvar.backend.cuda.backend import CudaBackend

    return CudaBackend(threads)


def needs_gpu(device: Device | None) -> bool:
    """Whether the device takes a real GPU, which CUDA in Triton's interpreter does not."""
    return device == "cuda" and not is_interpreted()


def count_gpus() -> int:
    _require_extra()
    import torch

    return int(torch.cuda.device_count())


def has_gpu_driver() -> bool:
    return os.path.exists(_DRIVER)


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise SetupError("--device cuda needs PyTorch and Triton; install Elinvar with its [cuda] extra")
