"""Tells whether Triton's interpreter runs the kernels on the CPU, without importing Triton."""

import os


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
