"""An inference server that gives every request the same bits, whatever else it is serving.

The names exported here are the whole public Python API.
"""

from elinvar.async_llm import AsyncLLM
from elinvar.errors import ElinvarError, RequestError, SetupError, UnavailableError
from elinvar.llm import LLM
from elinvar.request.events import Event, Logprob
from elinvar.request.outputs import CompletionOutput, RequestOutput
from elinvar.sampling.params import SamplingParams
from elinvar.version import VERSION

__version__ = VERSION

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
