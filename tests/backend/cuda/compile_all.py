"""Compiles what real models launch, for chips that need not be here. Prints each kernel's needs."""

import json
import sys

import ml_dtypes
import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from elinvar.backend.base import Attention, CacheShape, SampleRequest, Span
from elinvar.backend.cuda import backend, launching
from tests.backend.cuda.test_kernels import FORMATS, pack

compiled = set()


def compile_only(kernel, grid, *arguments, **constants):
    """Specializes as a launch would, since alignment decides how loads are pipelined."""
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature, attributes = {}, {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if value is None:
            constants[name] = None
            continue
        signature[name] = "i32" if isinstance(value, int) else mangle_type(value)
        if torch.is_tensor(value) or (
            isinstance(value, int) and value % 16 == 0 and name not in kernel.do_not_specialize
        ):
            attributes[index,] = [["tt.divisibility", 16]]
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    if (key := repr((kernel.__name__, signature, constants))) not in compiled:
        compiled.add(key)
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        binary = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)
        found = {
            "shared": binary.metadata.shared,
            "tensor_cores": "mma" in binary.asm["ptx"],
            "atomics": "atom." in binary.asm["ptx"],
        }
        print(
            json.dumps({"kernel": kernel.__name__, "weights": signature.get("weights"), **found}), flush=True
        )


def compile_model(cuda, format, kv_dtype, head_dim, rare_parts):
    def matrix(outputs, inputs, gated=False):
        return pack(cuda, format, *[np.ones((outputs, inputs), np.float32)] * (1 + gated))

    hidden, weight = 4 * head_dim, np.ones(head_dim, np.float32)
    table = pack(cuda, "int8" if format == "int4" else format, np.ones((64, hidden), np.float32))
    up, qkv, positions = (
        matrix(64, hidden, True),
        matrix(6 * head_dim, hidden),
        cuda.pack([np.ones((9, hidden), ml_dtypes.bfloat16)], "none"),
    )

    def forward(ops):
        x = ops.embed(table, 2.0, positions if rare_parts else None)
        x = ops.norm(
            x, np.ones(hidden, np.float32), 1e-5, *((np.ones(hidden, np.float32), x) if rare_parts else ())
        )
        layer = Attention(0, 0, 4, 0.1, *((9, 50.0, weight, weight, 1e-6) if rare_parts else ()))
        x = ops.attention(ops.linear(x, qkv), ops.rotary_angles(weight[::2], 1.0), layer)
        if not rare_parts:
            return ops.linear(x, up, None, None, "silu")
        routes = ops.route(x, 2, True)
        return ops.soft_cap(ops.mix_experts(ops.expert_linear(x, routes, [up, up], "gelu"), routes), 30.0)

    program = cuda.compile(forward, [CacheShape(kv_dtype, 1, 1, head_dim)], [1])
    program.step([Span([0, 0], 0, 2, [[0]])], [SampleRequest(0)])


if __name__ == "__main__":
    launching.launch = compile_only
    backend._find_device = lambda: (torch.device("cpu"), "none", "none")
    cuda = backend.CudaBackend(1)
    for format in FORMATS:
        compile_model(cuda, format, "f16", 128, False)
    compile_model(cuda, "bf16", "f16", 256, True)
    compile_model(cuda, "int4", "int8", 256, True)
