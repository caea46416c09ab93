"""Real models' widths, each with the fewest layers that have every kind, and weights without values."""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import shapes
from elinvar.backend.cpu import _kernels
from elinvar.backend.weights import PackedMatrix, stored_outputs
from elinvar.checkpoint.folder import ModelFolder
from elinvar.model.layers.weights import Weights
from elinvar.model.loading.loader import read_model


class Case(NamedTuple):
    config: dict
    format: str = "bf16"
    """Of the weights."""
    kv_dtype: str = "f16"
    max_drafts: int = 0


SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA_3_8B = shapes.LLAMA_3_8B | {"num_hidden_layers": 2}
QWEN_3_5_35B_A3B = shapes.QWEN_3_5_35B_A3B | {"num_hidden_layers": 2, "full_attention_interval": 2}
GEMMA_4_E2B = shapes.GEMMA_4_E2B | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "ME*",
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 262144,
}
GLM_4_7_FLASH = {
    "model_type": "glm4_moe_lite",
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "max_position_embeddings": 202752,
}
BGE_BASE = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 1,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}

CASES = {
    "llama": Case(LLAMA_3_8B),
    "llama-f16": Case(LLAMA_3_8B, "f16"),
    "llama-int8": Case(LLAMA_3_8B, "int8", "int8"),
    "llama-int4": Case(LLAMA_3_8B, "int4"),
    "llama-q8_0": Case(LLAMA_3_8B, "q8_0"),
    "llama-q4_0": Case(LLAMA_3_8B, "q4_0"),
    "qwen3.5": Case(QWEN_3_5_35B_A3B, max_drafts=4),
    "gemma4": Case(GEMMA_4_E2B),
    "gpt-oss": Case(GPT_OSS_20B, "mxfp4"),
    "nemotron": Case(NEMOTRON_3_NANO),
    "glm": Case(GLM_4_7_FLASH),
    "bert": Case(BGE_BASE, "f32"),
}


def read_architecture(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_model(ModelFolder(Path(folder)))


class HollowWeights(Weights):
    """Matrices in the formats that a checkpoint of `format` gives. `upload` must not read their bytes."""

    def __init__(self, format, upload):
        super().__init__(format if format in ("int8", "int4") else "none")
        self._format = format

        @cache
        def hollow(format, outputs, inputs, gated):
            data = np.empty(_kernels.matrix_bytes(format, stored_outputs(outputs, gated), inputs), np.uint8)
            matrix = PackedMatrix(data, format, outputs, inputs, gated)
            return replace(matrix, data=upload(matrix))

        self._hollow = hollow

    def close(self):
        self._hollow.cache_clear()

    def floats(self, name, shape):
        """Not ones, for which a layer may leave an operation out."""
        return np.full(shape, 0.5, np.float32)

    def matrix(self, parts, inputs, quantization, gated):
        rows = [part.split.total for part in parts]
        format = self._stored_format(parts[0].module) if quantization == "none" else quantization
        return self._hollow(format, rows[0] if gated else sum(rows), inputs, gated)

    def _stored_format(self, module):
        is_plain = self.quantization != "none" or (self._format == "mxfp4" and ".experts." not in module)
        return "bf16" if is_plain else self._format
