import pytest

from elinvar.backend.devices import open_backend


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def backend(request):
    """Each back end. Without a GPU, CUDA's kernels run in Triton's interpreter."""
    if request.param == "cuda":
        pytest.importorskip("triton")
    return open_backend(request.param, 2)
