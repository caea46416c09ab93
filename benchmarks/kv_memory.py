"""Measures the memory of one long sequence's KV cache, with Gemma 3 4B's layers and heads.

python -m benchmarks.kv_memory
"""

import psutil

from benchmarks.machine import work_path
from benchmarks.random_model import random_prompts, write_random_model
from elinvar import LLM, SamplingParams

TOKENS = 32_000
LAYERS = 34
# Only the cache has Gemma's shape. The matrices are small, so that the prompt takes minutes at most.
CONFIG = {
    "model_type": "ministral",
    "vocab_size": 1000,
    "hidden_size": 1024,
    "head_dim": 256,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 1024,
    "layer_types": ["full_attention" if index % 6 == 5 else "sliding_attention" for index in range(LAYERS)],
}


def main() -> None:
    llm = LLM(write_random_model(work_path("gemma-3-cache-shape"), CONFIG), quantization="int8")
    params = SamplingParams(temperature=0, max_tokens=1)
    (prompt,) = random_prompts(1, TOKENS, CONFIG["vocab_size"])
    process = psutil.Process()
    before = process.memory_info().rss
    llm.generate(prompt, params)
    grown = process.memory_info().rss - before
    (again,) = llm.generate(prompt[:-500] + prompt[:500], params)
    print(f"resident memory grew by {grown / 1e6:,.0f} MB for {TOKENS:,} tokens")
    print(f"with its last 500 tokens replaced, the prompt reused {again.num_cached_tokens:,}")


if __name__ == "__main__":
    main()
