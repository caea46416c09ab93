"""Tries tiles for the GPU's matrix products, and names the best one for each shape of matrix.

python -m benchmarks.tune_gpu [--formats bf16 int8] [--shapes 4096x14336 ...]

One tile must serve every batch, so the best is the one with the least geometric mean of its times for
one stream, for a crowd and for prefill. Its findings go into `choose_tile` in backend/cuda/tiles.py.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import geometric_mean
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
from triton.testing import do_bench_cudagraph

from elinvar.backend.base import PackedMatrix
from elinvar.backend.cuda import tiles
from elinvar.backend.cuda.formats import FORMATS
from elinvar.backend.cuda.matrix import Matrix
from elinvar.backend.cuda.ops.linear import linear
from elinvar.backend.cuda.step import Constants, Step, Tensor
from elinvar.backend.cuda.tiles import Tile

LLAMA_3_8B = ["6144x4096", "4096x4096", "28672x4096", "4096x14336"]
BATCHES = (1, 64, 4096)
# Several times any L2 cache, so that weights come from memory, as they do in a model.
ROTATED_BYTES = 1 << 28

FLOAT_TILES = [
    Tile(128, 64, 64, 4, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(256, 64, 64, 4, 5),
    Tile(256, 64, 64, 8, 5),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 64, 4, 6),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 256, 64, 8, 4),
    Tile(256, 128, 64, 8, 4),
]
INTEGER_TILES = [
    Tile(16, 32, 256, 2, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(32, 32, 256, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(32, 64, 256, 4, 5),
    Tile(64, 32, 256, 8, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 64, 256, 8, 4),
    Tile(64, 128, 128, 8, 4),
]


class Trial(NamedTuple):
    format: str
    outputs: int
    inputs: int
    tile: Tile


def random_matrix(trial: Trial) -> PackedMatrix:
    format = FORMATS[trial.format]
    outputs, inputs = trial.outputs, trial.inputs
    if format.floats:
        data = Matrix(torch.randn(outputs, inputs, dtype=format.floats, device="cuda"))
    else:
        size = (outputs, inputs // 2 if format.levels else inputs)
        weights = torch.randint(256, size, dtype=torch.uint8, device="cuda")
        runs = 1 if format.channel_scales else inputs // format.scale_run
        dtype = torch.float32 if format.channel_scales else torch.bfloat16
        scales = torch.rand(runs, outputs, dtype=dtype, device="cuda")
        data = Matrix(weights if format.levels else weights.view(torch.int8), scales)
    return PackedMatrix(data, trial.format, outputs, inputs)


def random_rows(trial: Trial, count: int) -> Tensor:
    dtype = FORMATS[trial.format].floats or torch.float32
    return Tensor(torch.randn(count, trial.inputs, dtype=dtype, device="cuda"), trial.inputs)


def multiply(tile: Tile, x: Tensor, matrices: list[PackedMatrix]) -> None:
    step = Step("cuda", Mock(), Mock(), [], Constants("cuda"), None)
    with patch.object(tiles, "choose_tile", lambda matrix, has_experts: tiles.fit(tile, matrix)):
        for matrix in matrices:
            linear(step, x, None, None, [matrix], False, None, None, "none")


def fits(trial: Trial) -> bool:
    """Compiles the trial's kernel into Triton's cache."""
    try:
        multiply(trial.tile, random_rows(trial, 1), [random_matrix(trial)])
    except ValueError:
        return False
    return True


def microseconds(trial: Trial) -> list[float]:
    """Of one product, for each of `BATCHES`."""
    matrices = [random_matrix(trial)]
    matrices += [random_matrix(trial) for _ in range(ROTATED_BYTES // matrices[0].data.weights.nbytes)]
    products = [partial(multiply, trial.tile, random_rows(trial, rows), matrices) for rows in BATCHES]
    return [
        1e3 * do_bench_cudagraph(product, rep=1, return_mode="median") / len(matrices) for product in products
    ]


def report(times: dict[Trial, list[float]]) -> None:
    format, outputs, inputs, _ = next(iter(times))
    print(f"\n{format}, {outputs} x {inputs}, best first: microseconds for {BATCHES} rows")
    for trial in sorted(times, key=lambda trial: geometric_mean(times[trial])):
        rate = 2 * outputs * inputs * BATCHES[-1] / times[trial][-1] / 1e6
        columns = "".join(f"{each:9.1f}" for each in times[trial])
        print(f"  {tuple(trial.tile)!s:24}{columns}  ({rate:.0f} TFLOP/s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument("--shapes", nargs="+", default=LLAMA_3_8B, metavar="OUTPUTSxINPUTS")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    matrices = [
        (name, *map(int, shape.split("x"))) for name in arguments.formats for shape in arguments.shapes
    ]
    trials = [
        Trial(*matrix, tile)
        for matrix in matrices
        for tile in (FLOAT_TILES if FORMATS[matrix[0]].floats else INTEGER_TILES)
    ]
    with ProcessPoolExecutor(min(14, os.cpu_count() or 1), get_context("spawn")) as pool:
        fitting = [trial for trial, ok in zip(trials, pool.map(fits, trials), strict=True) if ok]
    for matrix in matrices:
        report({trial: microseconds(trial) for trial in fitting if trial[:3] == matrix})


if __name__ == "__main__":
    main()
