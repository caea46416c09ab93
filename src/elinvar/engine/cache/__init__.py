"""The KV cache's memory: who holds which blocks, and which can be reused."""
