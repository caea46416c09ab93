"""The larger kernels; the small ones are beside their operations. All keep these rules:

- No atomics, and no tile, number of warps or order of a sum that depends on the batch.
- Triton compiles again for an integer that is 1 or a multiple of 16, and may then lay a reduction out in
  another way. So counts are never specialized on, and every stride is a multiple of 64.
- `wait_for_inputs` comes first, and floats are multiplied with `dot`. Both are in primitives.py.
- Padding touches no cache or state, and a value that is not finite reaches only its own sequence.

The interpreter shows no race between threads, and no type that changes in a loop. Compile a new kernel with
tests/backend/cuda/compile_all.py.
"""
