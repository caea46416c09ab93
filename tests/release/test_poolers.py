"""Whole fingerprints and digests of every embedder and reranker, in every recipe.

Equal fingerprints give equal bits in every release, so an entry of poolers.json never changes.
To pin a new case, add it to CASES and run `python -m tests.release.test_poolers`.
"""

import hashlib
import json
import tempfile
from functools import partial
from pathlib import Path

import pytest

from elinvar import LLM
from tests.support import encoders
from tests.support.encoders import HIDDEN, NORMALIZE, dense, layer_norm, pooling
from tests.support.references import TEXTS, scores

PINNED = Path(__file__).with_name("poolers.json")
EVERY_MODULE = [
    pooling(["max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], include_prompt=False),
    dense(5 * HIDDEN, 50, use_residual=True),
    layer_norm(50),
    NORMALIZE,
    dense(50, 33, "GELU", bias=False),
    NORMALIZE,
]
EVERY_SETTING = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 20}
CASES = {
    **{f"{name} embedder": partial(encoders.write_embedder, family=name) for name in encoders.EMBEDDERS},
    **{f"{name} reranker": partial(encoders.write_reranker, family=name) for name in encoders.RERANKERS},
    "causal reranker": encoders.write_causal_reranker,
    "every module": partial(encoders.write_embedder, modules=EVERY_MODULE, pipeline=EVERY_SETTING),
}


def answers(folder, case):
    CASES[case](folder)
    task = "rerank" if case.endswith("reranker") else "embed"
    found = {}
    for quantization in ("none", "int8", "int4"):
        llm = LLM(folder, task=task, quantization=quantization, max_model_len=318, threads=1)
        results = scores(llm, "cat", TEXTS[:2]) if task == "rerank" else llm.embed(TEXTS, progress=False)
        found[llm.fingerprint] = hashlib.sha256(results.astype("<f4").tobytes()).hexdigest()[:24]
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_model_keeps_its_fingerprints_and_its_bits(tmp_path, case):
    assert answers(tmp_path, case) == json.loads(PINNED.read_text())[case]


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text())
    for case in [case for case in CASES if case not in pinned]:
        with tempfile.TemporaryDirectory() as scratch:
            pinned[case] = answers(Path(scratch), case)
    PINNED.write_text(json.dumps(pinned, indent=2) + "\n")
