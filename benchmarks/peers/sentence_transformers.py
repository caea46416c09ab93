"""sentence-transformers on PyTorch, in this process. It sorts texts by length and pads each batch."""

import os
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.embedding_texts import QUERY, Run, Subject
from benchmarks.machine import AVX2_ONLY, THREADS

BATCH_SIZES = (4, 8, 32)
_AVX2_SETTINGS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
"""PyTorch and its libraries read these once."""


def settings(subject: Subject, dtype: str = "float32") -> dict[str, Run]:
    if AVX2_ONLY:
        os.environ.update(_AVX2_SETTINGS)
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(THREADS)
    load = CrossEncoder if subject.reranks else SentenceTransformer
    model = load(subject.folder, device="cpu", model_kwargs={"dtype": dtype})

    def run(size: int, texts: list[str]) -> NDArray[np.float32]:
        if not subject.reranks:
            return np.asarray(model.encode(texts, batch_size=size), np.float32)
        pairs = [(QUERY, text) for text in texts]
        logits = model.predict(pairs, batch_size=size, activation_fn=torch.nn.Identity())
        return np.asarray(logits, np.float32)

    return {f"batches of {size}": partial(run, size) for size in BATCH_SIZES}
