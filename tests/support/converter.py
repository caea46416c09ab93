"""Converts small checkpoints with llama.cpp's own converter, and compares the result with the folder."""

import numpy as np

from benchmarks import accuracy
from benchmarks.peers import llama_cpp_source
from tests.support import tiny

TOKENS = np.random.default_rng(0).integers(3, tiny.TOKENS, 200).tolist()


def to_gguf(folder, path, kind="f32", **options):
    """`kind` is f32, f16, bf16 or q8_0, and `options` are the converter's."""
    return llama_cpp_source.convert(folder, path, kind, any_vocabulary=True, eager=True, **options)


def assert_gguf_matches(folder, scratch, exact=True, kind="f32", **options):
    """Returns the file. It is not `exact` where the converter folds or rounds values."""
    file = to_gguf(folder, scratch / "model.gguf", kind, **options)
    expected, found = (accuracy.elinvar_logits(str(model), TOKENS)[0] for model in (folder, file))
    assert accuracy.compare(expected, found, TOKENS).logprob_error <= 0.005
    if exact:
        assert np.array_equal(expected, found)
    return file
