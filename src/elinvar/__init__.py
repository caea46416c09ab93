"""An inference server that gives every request the same bits, whatever else it is serving.

The names exported here are the whole public Python API.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from elinvar.errors import ElinvarError, RequestError, SetupError, UnavailableError
from elinvar.request.events import Event, Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput
from elinvar.sampling.params import SamplingParams
from elinvar.version import VERSION

# These import the whole frontend, which workers and sandboxes would otherwise wait for.
_ON_FIRST_USE = {"LLM": "elinvar.llm", "AsyncLLM": "elinvar.async_llm"}

if _typing.TYPE_CHECKING:
    from elinvar.async_llm import AsyncLLM
    from elinvar.llm import LLM
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'elinvar' has no attribute {name!r}")
        return getattr(_importlib.import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]


__version__ = VERSION

# A pickle names each class by its module. Those written by 0.1 have these two names, and must load.
_sys.modules["elinvar.engine.events"] = _sys.modules[Event.__module__]
_sys.modules["elinvar.engine.outputs"] = _sys.modules[RequestOutput.__module__]

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ElinvarError",
    "Event",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "UnavailableError",
]
