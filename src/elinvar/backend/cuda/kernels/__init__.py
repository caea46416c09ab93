"""The larger kernels; the small ones are beside their operations. No kernel has an atomic, and none has
a tile that depends on the batch.

Triton compiles again for an integer that is 1 or a multiple of 16, and may then lay a reduction
out in another way. So counts are never specialized on, and every stride is a multiple of 64.
"""
