"""Paged attention against the CPU's, and the same bits however its work is divided."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK, Attention, CacheShape, Span, first_visible_block
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.devices import open_backend
from elinvar.errors import SetupError
from tests.backend.cpu.test_arithmetic import normal

pytest.importorskip("triton")

import torch

from elinvar.backend.cuda import attention_tiles, launching
from elinvar.backend.cuda.batch import BatchShape
from elinvar.backend.cuda.cache import Cache
from elinvar.backend.cuda.kernels import attention_plan
from elinvar.backend.cuda.ops.attention import attention
from elinvar.backend.cuda.step import Constants, Step
from tests.backend.cuda.test_kernels import assert_close, pack

ON_GPU = torch.cuda.is_available()
SPLIT = 256 if ON_GPU else 32
TOKENS = 2 * SPLIT + 6


@pytest.fixture(scope="module")
def cuda():
    return open_backend("cuda", 1)


@pytest.fixture
def short_splits(monkeypatch):
    """The interpreter is too slow for contexts of many real splits."""
    if not ON_GPU:
        for key, tile in attention_tiles.TILES.items():
            small = tile._replace(keys=32, values=32, split=SPLIT, long_split=2 * SPLIT)
            monkeypatch.setitem(attention_tiles.TILES, key, small)


def size(real, tiny):
    return real if ON_GPU else tiny


class Sequence:
    """A sequence whose token at each position stands for that row. Its blocks are scattered."""

    def __init__(self, backend, rows, shape, forward, window=0):
        table = backend.pack([rows], "none")
        blocks = len(rows) // BLOCK_SIZE + 1
        self.program = backend.compile(lambda ops: forward(ops, ops.embed(table)), [shape], [blocks])
        self.program.pools[0][:] = 0xFF
        self.table = random.Random(0).sample(range(blocks), blocks)
        self.window = window

    def run(self, *chunks):
        """Takes the start, the end and perhaps the outputs of each span. All store the same bits."""
        spans = []
        for start, end, *outputs in chunks:
            gone = first_visible_block(start, self.window)
            table = [NO_BLOCK] * gone + self.table[gone:]
            spans.append(
                Span(list(range(start, end)), start, outputs[0] if outputs else end - start, [table])
            )
        faults, _ = self.program.step(spans)
        assert not faults
        return self.program.logits()

    def assert_same(self, prefilled, *chunks):
        rows = [row for start, end, *last in chunks for row in range(end - last[0] if last else start, end)]
        assert self.run(*chunks).tobytes() == prefilled[rows].tobytes()


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=1) <= 5e-3 * np.linalg.norm(expected, axis=1)).all()


def layer_of(heads, shape, rotated, **options):
    """The width of a layer's rows, and its forward pass."""
    layer = Attention(0, 0, heads, shape.head_dim**-0.5, **options)
    stored = {None: 2, "qk": 1}[layer.parts] * shape.kv_heads
    gates = {None: 0, "heads": 1}.get(layer.gate, shape.head_dim) * heads
    frequencies = np.geomspace(1, 1e-3, rotated // 2, dtype=np.float32)

    def forward(ops, x):
        return ops.attention(x, ops.rotary_angles(frequencies, 1.0) if rotated else None, layer)

    return (heads + stored) * shape.head_dim + gates, forward


def norms(head_dim, *names):
    weights = {f"{name}_weight": 1 + normal(head_dim, seed=seed) / 4 for seed, name in enumerate(names)}
    return {**weights, "epsilon": 1e-6}


def family(name):
    """Its query heads, cache, rotated dimensions and options."""
    match name:
        case "qwen3.5":
            dim = size(256, 24)
            options = {"gate": "interleaved", **norms(dim, "query", "key")}
            return size(8, 4), CacheShape("f16", 1, 2, dim), dim // 4, options
        case "gemma4":
            dim = size(512, 40)
            options = {"parts": "qk", **norms(dim, "query", "key", "value")}
            return size(8, 2), CacheShape("f16", 1, 1, dim), dim, options
        case "gemma2-int8":
            dim = size(256, 16)
            return 2, CacheShape("int8", 1, 1, dim), dim, {"cap": 2.0, "window": SPLIT + 5}
        case "gpt-oss":
            dim, heads = size(64, 8), size(16, 3)
            options = {"sinks": 3 * normal(heads), "window": size(128, 9)}
            return heads, CacheShape("f16", 1, size(2, 1), dim), dim, options
        case "position-scale":
            options = {"position_beta": 0.5, "position_period": 20, "gate": "elements"}
            return 2, CacheShape("f16", 1, size(2, 1), size(96, 12)), 0, options
        case "head-gates-int8":
            dim = size(128, 16)
            return size(7, 2), CacheShape("int8", 1, 1, dim), dim, {"gate": "heads"}
        case "latent" | "latent-int8":
            rotary, latent = size((64, 512), (8, 40))
            shape = CacheShape("int8" if "int8" in name else "f16", 1, 1, rotary + latent, latent)
            return size(20, 2), shape, rotary, {"parts": "qk"}


@pytest.mark.slow
@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5",
        "gemma4",
        "gemma2-int8",
        "gpt-oss",
        "position-scale",
        "head-gates-int8",
        "latent",
        "latent-int8",
    ],
)
def test_a_familys_attention_is_the_cpus_in_prefill_and_has_the_same_bits_in_decode(cuda, name):
    heads, shape, rotated, options = family(name)
    width, forward = layer_of(heads, shape, rotated, **options)
    rows = normal(TOKENS, width)
    sequence = Sequence(cuda, rows, shape, forward, options.get("window", 0))
    prefilled = sequence.run((0, TOKENS))
    expected = Sequence(CpuBackend(2), rows, shape, forward).run((0, TOKENS))
    assert_near(prefilled, expected)
    sequence.assert_same(prefilled, (5, 6), (SPLIT - 1, SPLIT + 1), (TOKENS - 1, TOKENS))


@pytest.mark.slow
@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize("window", [0, SPLIT + 8])
def test_bits_depend_neither_on_chunks_nor_on_the_crowd_nor_on_who_joins_the_parts(cuda, monkeypatch, window):
    shape = CacheShape("f16", 1, size(2, 1), size(128, 8))
    width, forward = layer_of(size(8, 2), shape, shape.head_dim, window=window)
    long_splits = 4 * attention_tiles.choose_tile(shape, 0).long_split
    count = 3 * SPLIT + 4 if window else long_splits * 5 // 4 + 3
    rows = normal(count, width)
    sequence = Sequence(cuda, rows, shape, forward, window)
    prefilled = sequence.run((0, count))
    assert_near(prefilled, Sequence(CpuBackend(4), rows, shape, forward).run((0, count)))

    edges = [0, SPLIT - 1, SPLIT, 2 * SPLIT + 6, 2 * SPLIT + 7, count - 4, count - 1]
    decoding = [(at, at + 1) for at in edges + size(list(range(1, count, 23)), [])]
    # Drafts that cross an edge, and a chunk of several tiles that starts within a block.
    mixed = [(count - 6, count - 1), (SPLIT - 3, SPLIT + 40), (SPLIT + 6, SPLIT + 10), (count - 1, count)]
    sequence.assert_same(prefilled, *decoding)
    sequence.assert_same(prefilled, *mixed)
    # There is room for the parts of the longest spans, and then for none.
    for capacity in (size(25, 12), 1):
        monkeypatch.setattr(attention_tiles, "MOST_PARTS", capacity)
        sequence.assert_same(
            prefilled, (SPLIT - 1, SPLIT + 1), (2 * SPLIT, 2 * SPLIT + 2), (count - 1, count)
        )


@pytest.mark.slow
@pytest.mark.usefixtures("short_splits")
def test_more_heads_than_a_tile_has_rows_can_share_keys(cuda):
    shape = CacheShape("f16", 1, 1, size(64, 4))
    width, forward = layer_of(71, shape, 0)
    rows = normal(size(300, 3), width)
    found, expected = (
        Sequence(each, rows, shape, forward).run((0, len(rows))) for each in (cuda, CpuBackend(2))
    )
    assert_near(found, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("short_splits")
def test_only_outputs_attend_and_a_layer_reads_the_keys_of_another(cuda, monkeypatch):
    dim = size(128, 8)
    shape = CacheShape("f16", 2, 1, dim)
    frequencies = np.geomspace(1, 1e-3, dim // 2, dtype=np.float32)
    writer = Attention(0, 1, 2, dim**-0.5, gate="elements", outputs_only=True)
    reader = Attention(0, 1, 1, 1.0, parts="q", gate="interleaved", outputs_only=True)
    reader = reader._replace(position_beta=0.3, position_period=9)

    def forward(ops, x):
        angles = ops.rotary_angles(frequencies, 1.0)
        return ops.attention(ops.attention(x, angles, writer), angles, reader)

    count = SPLIT + 9
    rows = normal(count, 6 * dim)
    sequence = Sequence(cuda, rows, shape, forward)
    prefilled = sequence.run((0, count))
    assert_near(prefilled, Sequence(CpuBackend(2), rows, shape, forward).run((0, count)))
    sequence.assert_same(prefilled, (3, 7, 0), (SPLIT - 4, count, 3), (0, 1, 1), (1, 3, 0), (4, 9, 1))
    sequence.assert_same(prefilled, (0, 1), (count - 1, count), (7, 8))
    sequence.assert_same(prefilled, (0, 9, 0))
    # Padding makes the outputs as many as the rows, though they are other rows.
    monkeypatch.setattr(sequence.program, "_shape_without_graph", lambda needed: BatchShape(16, 16, 4))
    sequence.assert_same(prefilled, (3, 7, 0), (SPLIT - 2, SPLIT + 3, 2), (4, 9, 1))


@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_operations_around_latent_attention(cuda, interleaved):
    heads, key_dim, rotary, latent = 3, size(128, 10), size(64, 6), size(512, 20)
    weight = normal(latent)

    def operation(backend):
        matrices = [pack(backend, "f32", normal(latent, key_dim, seed=head)) for head in range(heads)]

        def run(ops, x):
            queries = ops.columns(x, 0, heads * (key_dim + rotary))
            rows = ops.split_heads(queries, heads, key_dim)
            absorbed = ops.expert_linear(rows, ops.head_routes(heads, False), matrices)
            qk = ops.latent_qk(queries, absorbed, x, rotary, interleaved, weight, 1e-6)
            return ops.join_heads(ops.split_heads(qk, heads + 1, rotary + latent - 1))

        return run

    assert_close(cuda, normal(3, heads * (key_dim + rotary) + 7), operation, 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("short_splits")
def test_results_are_written_in_the_type_of_the_product_that_reads_them(cuda):
    shape = CacheShape("f16", 1, 1, size(128, 32))
    width, attend = layer_of(2, shape, 0)
    rows = normal(SPLIT + 2, width)

    def sequence_on(backend):
        matrix = pack(backend, "f16", normal(64, 2 * shape.head_dim))
        return Sequence(backend, rows, shape, lambda ops, x: ops.linear(attend(ops, x), matrix))

    sequence = sequence_on(cuda)
    prefilled = sequence.run((0, len(rows)))
    assert_near(prefilled, sequence_on(CpuBackend(2)).run((0, len(rows))))
    sequence.assert_same(prefilled, (SPLIT, SPLIT + 1))


def test_integer_attention_is_refused_by_name(cuda):
    with pytest.raises(SetupError, match="--attention int8"):
        cuda.block_bytes(CacheShape("int8", 1, 1, 64, attention="int8"))


def plan_llama(monkeypatch, spans):
    """Runs a layer of Llama 3 8B with no kernel but the plan, on spans of a position and a count.

    Returns the bytes that it allocates beside its result, its grids, and its tasks.
    """
    device = "cuda" if ON_GPU else "cpu"
    words, rows = [], 0
    for position, count in spans:
        words += [rows, count, position, 0, 0, 0, 0, 0]
        rows += count
    zeros = torch.zeros(rows, dtype=torch.int32, device=device)
    lists = SimpleNamespace(
        spans=zeros.new_tensor(words), positions=zeros, output_rows=zeros, table_starts=[zeros], tables=zeros
    )
    shape = SimpleNamespace(rows=rows, outputs=len(spans), spans=len(spans))
    step = Step(
        device, shape, lists, [Cache(CacheShape("f16", 1, 8, 128), 1, device)], Constants(device), zeros
    )
    qkv = step.empty(rows, 48 * 128)
    tensors, grids, launch = {}, [], launching.launch

    def record(kernel, grid, *arguments, **constants):
        tensors.update({each.data_ptr(): each for each in arguments if torch.is_tensor(each)})
        grids.append(grid)
        if kernel is attention_plan.plan_tasks:
            launch(kernel, grid, *arguments, **constants)

    with monkeypatch.context() as patch:
        patch.setattr(launching, "launch", record)
        out = attention(step, qkv, None, 0, 0, 32, 0.1, 0, 0.0, None, None, 0.0)
    scratch = sum(each.nbytes for each in tensors.values()) - qkv.data.nbytes - out.data.nbytes
    (plan,) = step.shared.values()
    tasks = plan.tasks.cpu().numpy()
    return scratch, grids, tasks[: tasks[:, attention_plan.TOKENS.value].tolist().index(0)]


def test_scratch_and_grids_are_the_same_at_128000_tokens_as_at_the_start(monkeypatch):
    scratch, grids, tasks = plan_llama(monkeypatch, [(128_000 - 8192, 8192)])
    assert (scratch, grids) == plan_llama(monkeypatch, [(0, 8192)])[:2]
    queries = 8192 * 32 * 128 * 2
    assert scratch - queries < 50 << 20
    assert tasks[:, attention_plan.TOKENS.value].sum() == 8192


@pytest.mark.slow
def test_one_long_stream_is_spread_over_the_chip_though_the_scratch_is_full(monkeypatch):
    monkeypatch.setattr(attention_tiles, "MOST_PARTS", size(400, 150))
    others = size(255, 15)
    _, _, tasks = plan_llama(monkeypatch, [(600, 1)] * others + [(127_999, 1)])
    lengths = tasks[:, attention_plan.END.value] - tasks[:, attention_plan.BEGIN.value]
    assert lengths[:others].tolist() == [601] * others
    assert lengths[others:].sum() == 128_000
    assert lengths.max() <= math.ceil(128_000 / 100)
