"""Whole GGUF files that mix K-quants and their like, and the widening that release 0.1.0 did instead."""

import logging
import random
import zlib

import pytest

from benchmarks import accuracy
from elinvar import LLM, SamplingParams
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.model.test_families import TOKENS
from tests.support import families
from tests.support.gguf_files import NATIVE_TYPES, write_gguf
from tests.support.shards import sharded_logits

PARAMS = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=1)
TYPES = [*NATIVE_TYPES, "MXFP4", "Q8_0", "F16"]


def any_type(name):
    """Neighbouring modules differ, and a layer's experts do not."""
    words = name.split(".")
    return TYPES[zlib.crc32(".".join([*words[:3], words[-2]]).encode()) % len(TYPES)]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": False}),
        (
            "qwen3_moe",
            {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 256, "num_experts": 4},
        ),
    ],
)
def test_a_file_of_mixed_types(family, changes, tmp_path, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = families.write_family(tmp_path / "folder", family, **sizes, head_dim=64, **changes)
    file = write_gguf(folder, tmp_path / "model.gguf", any_type)
    with caplog.at_level(logging.WARNING):
        found, size = accuracy.elinvar_logits(str(file), TOKENS)
    assert not caplog.text
    # A matrix is padded to 64 rows, which is much for three fp32 routers of 4.
    router_padding = 3 * 60 * 256 * 4 if "num_experts" in changes else 0
    assert size - router_padding < 1.05 * file.stat().st_size
    assert accuracy.compare(accuracy.reference_logits(str(folder), TOKENS), found, TOKENS).mean_kl <= 0.02
    assert sharded_logits(file, TOKENS, 2, 2) == sharded_logits(file, TOKENS)

    convert_model(str(file), tmp_path / "converted", EngineOptions())
    assert LLM(tmp_path / "converted").fingerprint == LLM(file).fingerprint
    rng, recipe = random.Random(0), {"max_model_len": CONTEXT}
    workload = random_workload(rng, 5)
    expected = alone(file, recipe, workload)
    for source in (file, tmp_path / "converted"):
        assert with_llm(source, recipe | random_options(rng), workload)[0] == expected
