"""An inference server that gives every request the same bits, whatever else it is serving.

The names exported here are the whole public Python API.
"""

import sys as _sys
import typing as _typing

from elinvar.errors import ElinvarError, RequestError, SetupError, UnavailableError
from elinvar.request.events import Event, Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput, RerankOutput
from elinvar.sampling.params import SamplingParams
from elinvar.version import VERSION

if _typing.TYPE_CHECKING:
    from elinvar.async_llm import AsyncLLM
    from elinvar.llm import LLM
else:
    # These two import the whole frontend, which workers and sandboxes would otherwise wait for.

    def __getattr__(name: str) -> object:
        if name == "LLM":
            from elinvar.llm import LLM

            return LLM
        if name == "AsyncLLM":
            from elinvar.async_llm import AsyncLLM

            return AsyncLLM
        raise AttributeError(f"module 'elinvar' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})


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
    "RerankOutput",
    "SamplingParams",
    "SetupError",
    "UnavailableError",
]
