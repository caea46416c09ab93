"""Processes for work on users' input, whose crash, memory or time must harm nobody else.

They contain faults. They are no security boundary: they have the server's rights.
"""

from elinvar.sandbox.process import SandboxError, SandboxLostError, SandboxProcess
from elinvar.sandbox.sandbox import Sandbox

__all__ = ["Sandbox", "SandboxError", "SandboxLostError", "SandboxProcess"]
