"""What the attention layer and the decoder refuse, and how they are split."""

import numpy as np
import pytest

from elinvar import LLM, SamplingParams, SetupError
from tests.support import families, tiny
from tests.support.shards import sharded_logits

TOKENS = np.random.default_rng(0).integers(3, tiny.TOKENS, 70).tolist()


def test_8_bit_keys_are_refused_where_a_bias_drowns_them(tmp_path):
    network = families.network("qwen2")
    network.model.layers[1].self_attn.k_proj.bias.data[23] = -400
    model = families.save(network, tmp_path)
    with pytest.raises(SetupError, match=r"layers.1.self_attn.k_proj.bias reaches 400.*--kv-cache-dtype f16"):
        LLM(model, kv_cache_dtype="int8")
    (sample,) = LLM(model).generate(TOKENS, SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs
    assert len(sample.token_ids) == 2


def test_ranks_share_out_the_queries_of_one_kv_head(tmp_path):
    model = families.write_family(tmp_path, "qwen2", num_key_value_heads=1)
    assert sharded_logits(model, TOKENS, ranks=4) == sharded_logits(model, TOKENS)
