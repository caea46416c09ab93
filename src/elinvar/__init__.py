"""An inference server that gives every request the same bits, whatever else it is serving.

The names exported here are the whole public Python API.
"""

import sys as _sys

from elinvar.async_llm import AsyncLLM
from elinvar.errors import ElinvarError, RequestError, SetupError, UnavailableError
from elinvar.llm import LLM
from elinvar.request.events import Event, Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput
from elinvar.sampling.params import SamplingParams
from elinvar.version import VERSION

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
