import importlib.util

import pytest

from elinvar.backend.cuda.interpreter import is_interpreted


@pytest.fixture(scope="module", autouse=True)
def quicker_interpreter():
    if not is_interpreted() or not importlib.util.find_spec("triton"):
        yield
        return
    from tests.support.interpreter import quickened

    with quickened():
        yield
