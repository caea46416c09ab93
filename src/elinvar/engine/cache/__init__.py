"""The memory for keys, values and recurrent state: who holds which blocks, and which can be reused."""
