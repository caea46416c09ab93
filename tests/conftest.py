import atexit
import gc
import os

import pytest

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
# Tests run two at a time, and these libraries' idle threads would spin on the other's core.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Without huge pages, PyTorch spends a third of a reference model's time in page faults.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("tests.support")

from elinvar import LLM  # noqa: E402
from elinvar.checkpoint.locate import locate  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.processes import children_end_with_the_run  # noqa: E402, F401
from tests.support.server import SMALL_MODEL, serving  # noqa: E402
from tests.support.tokenizer_kinds import tokenizer_pair  # noqa: E402, F401


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off what the tests import, which takes it a second to search."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Extension modules would report their objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Elinvar's own cache starts empty, and the hub's stays where it is."""
    from huggingface_hub import constants

    os.environ |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_llm(tiny_model):
    return LLM(tiny_model)


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """Recurrent layers beside attention."""
    from tests.support.families import write_family

    return write_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", max_position_embeddings=4096)


@pytest.fixture(scope="session")
def small_model():
    """The real weights, downloaded once."""
    locate(SMALL_MODEL)
    return SMALL_MODEL


@pytest.fixture(scope="session")
def small_llm(small_model):
    return LLM(small_model, quantization="int8")


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with serving(tiny_model, "--served-model-name", "owner/tiny") as server:
        yield server


@pytest.fixture(scope="session")
def small_server(small_model):
    with serving(small_model, "--quantization", "int8") as server:
        yield server
