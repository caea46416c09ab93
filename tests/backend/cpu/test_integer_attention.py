"""--attention int8: close to float attention, and the same bits however its rows are divided."""

import numpy as np
import pytest

from benchmarks import accuracy
from elinvar import LLM, SetupError
from elinvar.backend.base import Attention, CacheShape, Span
from elinvar.backend.cpu import CpuBackend, _kernels
from tests.support import families

TOKENS = 600
HEADS, KV_HEADS = 6, 2
VARIANTS = {
    "plain": {},
    "window": {"window": 70},
    "cap and sinks": {"cap": 3.0, "sinks": np.linspace(-2, 6, HEADS, dtype=np.float32), "window": 300},
}


def attend(rows, head_dim, variant, cuts, integer=True, dtype="f16", threads=2):
    backend = CpuBackend(threads)
    table = backend.pack([rows], "none")
    layer = Attention(0, 0, HEADS, head_dim**-0.5, integer=integer, **VARIANTS[variant])

    def forward(ops):
        angles = ops.rotary_angles(np.geomspace(1, 1e-4, head_dim // 2, dtype=np.float32), 1)
        return ops.attention(ops.embed(table), angles, layer)

    blocks = list(range(TOKENS // 32 + 1))[::-1]
    program = backend.compile(forward, [CacheShape(dtype, 1, KV_HEADS, head_dim)], [len(blocks)])
    program.pools[0][:] = 0xFF
    results, faults = [], []
    for tokens in np.split(np.arange(len(rows)), cuts):
        found, _ = program.step([Span(tokens.tolist(), int(tokens[0]), len(tokens), [blocks])])
        faults += tokens[found].tolist()
        results.append(program.logits())
    return np.concatenate(results), faults


def random_rows(head_dim):
    return np.random.default_rng(0).standard_normal((TOKENS, (HEADS + 2 * KV_HEADS) * head_dim), np.float32)


@pytest.mark.parametrize("head_dim", [20, 64, 144])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_is_near_float_attention_and_exact_under_any_division(variant, head_dim, monkeypatch):
    rows = random_rows(head_dim)
    whole, faults = attend(rows, head_dim, variant, [])
    floats, _ = attend(rows, head_dim, variant, [], integer=False)
    assert not faults
    assert (np.linalg.norm(whole - floats, axis=1) <= 0.03 * np.linalg.norm(floats, axis=1)).all()
    cuts = [1, 2, 31, 64, 65, 250, 251, 255, 256, 257, 500, 599]
    for threads, kernels in enumerate(_kernels.supported_sets(), 1):
        monkeypatch.setenv("ELINVAR_ISA", kernels)
        assert (
            attend(rows, head_dim, variant, cuts, dtype="int8", threads=threads)[0].tobytes()
            == whole.tobytes()
        )


@pytest.mark.parametrize("part", [HEADS, HEADS + KV_HEADS], ids=["key", "value"])
def test_a_fault_is_reported_and_reaches_only_the_rows_that_see_it(part):
    rows = random_rows(64)[:200]
    clean, _ = attend(rows, 64, "window", [])
    rows[100, part * 64] = np.inf
    found, faults = attend(rows, 64, "window", [])
    assert faults == [100]
    assert np.flatnonzero(np.isnan(found).any(1)).tolist() == list(range(100, 170))
    assert (found[:100] == clean[:100]).all()
    assert (found[170:] == clean[170:]).all()


def biased_model(folder, norm, is_slow):
    """As in Qwen2.5, whose huge key biases lie in the dimensions that rotate slowly; or in all."""
    made = families.network("qwen2", use_sliding_window=False, max_position_embeddings=8192, head_dim=64)
    for layer in made.model.layers[::2]:
        bias = layer.self_attn.k_proj.bias.data.view(-1, 2, 32)
        bias[..., : 28 if is_slow else 0] = 0
        bias *= norm / bias.flatten(1).norm(dim=1).max()
    return str(families.save(made, folder))


@pytest.mark.parametrize(
    ("norm", "is_slow"), [(30, True), (60, False), (100, True), (750, True), (750, False)]
)
def test_large_key_biases_cost_no_accuracy(norm, is_slow, tmp_path):
    model = biased_model(tmp_path, norm, is_slow)
    tokens = np.random.default_rng(0).integers(3, 260, 8000).tolist()
    exact, rough = (
        accuracy.elinvar_logits(model, tokens, attention=each, outputs=500)[0] for each in ("f32", "int8")
    )
    assert 0 < accuracy.compare(exact, rough, tokens[-500:]).mean_kl <= 0.005


@pytest.mark.slow
def test_real_weights(small_model):
    assert 0 < accuracy.long_attention(small_model, length=1500, scored=500).mean_kl <= 0.005


def test_it_is_named_in_the_fingerprint(tiny_model, tiny_llm):
    named = LLM(tiny_model, attention="int8").fingerprint
    assert named == tiny_llm.fingerprint.replace("-kv.f16-", "-kv.f16-attn.int8-") != tiny_llm.fingerprint


def test_latent_attention_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"--attention int8 does not apply.*latent"):
        LLM(families.write_family(tmp_path, "glm4_moe_lite"), attention="int8")
