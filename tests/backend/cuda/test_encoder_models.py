"""Embedders and rerankers on the GPU back end, against the CPU's, and alone against in a crowd."""

import numpy as np
import pytest
import torch

from elinvar import LLM
from tests.engine.test_pooling_engines import add, texts_of
from tests.model.pooling.test_pooling_families import OWN_TEMPLATE
from tests.support import encoders, references
from tests.support.references import assert_close, scores

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
HAS_GPU = torch.cuda.is_available()
TEXTS = references.TEXTS if HAS_GPU else ["one", "a dog"]
# Attention rounds to float16, and a causal model's cache does on the CPU too.
TOLERANCE = 1e-2


def on_both(model, **options):
    return [
        LLM(model, device=device, threads=1, kv_cache_tokens=2048, **options) for device in ("cuda", "cpu")
    ]


@pytest.mark.parametrize("family", encoders.EMBEDDERS if HAS_GPU else ["gemma3_text", "qwen3"])
def test_vectors(tmp_path, family):
    modes = "lasttoken" if family == "qwen3" else ["cls", "mean"]
    gpu, cpu = on_both(encoders.write_embedder(tmp_path, family, [encoders.pooling(modes)]))
    together = gpu.embed(TEXTS, progress=False)
    assert_close(together, cpu.embed(TEXTS, progress=False), TOLERANCE)
    assert np.array_equal(together, [gpu.embed(text, progress=False) for text in TEXTS])


@pytest.mark.parametrize("family", [*encoders.RERANKERS, "causal"] if HAS_GPU else ["bert"])
def test_scores(tmp_path, family):
    if family == "causal":
        encoders.write_causal_reranker(tmp_path)
    else:
        encoders.write_reranker(tmp_path, family)
    if family in ("causal", "qwen3"):
        (tmp_path / "chat_template.jinja").write_text(OWN_TEMPLATE)
    gpu, cpu = on_both(tmp_path, task="rerank")

    def logits(llm, documents):
        return scores(llm, "a cat", documents, raw_scores=True)

    together = logits(gpu, TEXTS)
    assert_close(together, logits(cpu, TEXTS), TOLERANCE)
    assert np.array_equal(together, np.concatenate([logits(gpu, [text]) for text in TEXTS]))


@pytest.mark.skipif(not HAS_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_long_texts_run_whole_among_short_ones(tmp_path, quantization):
    model = encoders.write_embedder(tmp_path, "modernbert", max_position_embeddings=1100)
    gpu = LLM(model, device="cuda", quantization=quantization, max_model_len=1100)
    texts = texts_of([1100, 3, 600, *range(1, 200, 3)])
    together = gpu.embed(texts, progress=False)
    assert np.array_equal(together, [gpu.embed(text, progress=False) for text in texts])
    if quantization == "none":
        assert_close(together, LLM(model, max_model_len=1100).embed(texts, progress=False), TOLERANCE / 5)
    add(gpu._engine, 0, texts[0], 0)
    assert len(gpu._engine.step()) == 1
