"""A GGUF file gives the answers of a folder that holds the same values."""

import logging
import random

import gguf
import numpy as np
import pytest

from benchmarks import accuracy
from benchmarks.peers import llama_cpp_source
from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint import quantized
from elinvar.checkpoint.locate import locate
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text
from elinvar.tools.convert import convert_model
from tests.engine.test_invariance import CONTEXT, alone, random_options, random_workload, with_llm
from tests.model.test_families import TOKENS
from tests.support import families, spm
from tests.support.gguf_files import write_gguf
from tests.support.programs import run_rows
from tests.support.server import serving
from tests.support.shards import sharded_logits

HELLO = [{"role": "user", "content": "Hello there, it's 1234!"}]
PARAMS = SamplingParams(seed=0, max_tokens=12, logprobs=1)
AS_GGUF_HAS_THEM = {
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
}


@pytest.fixture
def folder(tmp_path):
    return families.write_family(tmp_path / "folder", "mistral", head_dim=16)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "F32"),
        ("mistral", "F16"),
        ("mixtral", "BF16"),
        ("qwen2", "F16"),
        ("qwen3", "BF16"),
        ("qwen3_moe", "F32"),
    ],
)
def test_float_files_give_the_folders_bits(tmp_path, family, kind):
    folder = families.write_family(tmp_path / "folder", family, **AS_GGUF_HAS_THEM.get(family, {}))
    file = write_gguf(folder, tmp_path / "model.gguf", lambda name: kind)
    assert LLM(file).chat(HELLO, PARAMS) == LLM(folder).chat(HELLO, PARAMS)
    assert sharded_logits(file, TOKENS) == sharded_logits(folder, TOKENS)


@pytest.mark.slow
def test_real_weights_tokenizer_and_template(small_model, tmp_path):
    file = llama_cpp_source.convert(locate(small_model).path, tmp_path / "small.gguf", "bf16")
    text = sample_text()[:20_000] + " \n\n 12345 naïve 日本語 <|im_end|>"
    assert Tokenizer(locate(str(file))).encode(text) == Tokenizer(locate(small_model)).encode(text)
    with serving(file) as server:
        served = server.chat(HELLO, seed=0, max_tokens=12)["choices"][0]["message"]["content"]
    expected = LLM(small_model).chat(HELLO, PARAMS)
    assert served == expected[0].outputs[0].text
    assert LLM(file).chat(HELLO, PARAMS) == expected


@pytest.mark.parametrize("kind", sorted(quantized.ALWAYS_KEPT))
def test_blocks_keep_their_values_exactly(kind):
    number = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(np.random.default_rng(0).standard_normal((70, 96), np.float32), number)
    tensor, values = (
        data.view(quantized.block_dtype(kind, *gguf.GGML_QUANT_SIZES[number])),
        gguf.dequantize(data, number),
    )
    for stored in (tensor, quantized.to_q8_0(tensor)):
        matrix = CpuBackend(1).pack([stored], "none")
        assert (
            run_rows(values, lambda ops, x, cpu, matrix=matrix: ops.embed(matrix)).logits() == values
        ).all()
        # 127 is rounded to itself, with a scale of 1.
        columns = run_rows(
            127 * np.eye(96), lambda ops, x, cpu, matrix=matrix: ops.linear(x, matrix)
        ).logits()
        assert (columns == 127 * values.T).all()


@pytest.mark.parametrize(
    ("type_of", "widened"),
    [
        (lambda name: "Q8_0", None),
        (lambda name: "Q4_0", None),
        (lambda name: {"v": "Q8_0", "k": "Q4_0"}.get(name.split(".")[-2][0], "Q5_0"), "Q5_0"),
    ],
    ids=["Q8_0", "Q4_0", "mixed"],
)
def test_quantized_files(folder, tmp_path, caplog, type_of, widened):
    file = write_gguf(folder, tmp_path / "model.gguf", type_of)
    with caplog.at_level(logging.WARNING):
        found = accuracy.elinvar_logits(str(file), TOKENS)[0]
        assert not caplog.text
        accuracy.elinvar_logits(str(file), TOKENS, widen=True)
    assert f"The {widened} tensors were widened" in caplog.text if widened else not caplog.text
    assert accuracy.compare(accuracy.reference_logits(str(folder), TOKENS), found, TOKENS).mean_kl <= 0.02
    rng, recipe = random.Random(0), {"max_model_len": CONTEXT}
    workload = random_workload(rng, 8)
    convert_model(str(file), tmp_path / "converted", EngineOptions())
    for source in (file, tmp_path / "converted"):
        assert with_llm(source, recipe | random_options(rng), workload)[0] == alone(file, recipe, workload)
    assert sharded_logits(file, TOKENS, 2, 2) == sharded_logits(file, TOKENS)
    assert sharded_logits(file, TOKENS, quantization="int4") == sharded_logits(
        folder, TOKENS, quantization="int4"
    )


def test_llama_3s_rotary_factors(tmp_path):
    folder = families.write_family(
        tmp_path / "folder", "llama", rope_scaling={"rope_type": "linear", "factor": 4.0}
    )
    file = write_gguf(folder, tmp_path / "model.gguf", extra={"rope_freqs.weight": np.full(8, 4, np.float32)})
    assert sharded_logits(file, TOKENS) == sharded_logits(folder, TOKENS)


def test_a_split_file_in_a_folder_of_its_own(folder, tmp_path):
    (tmp_path / "parts").mkdir()
    write_gguf(folder, tmp_path / "parts/model.gguf", split_max_tensors=12)
    assert LLM(tmp_path / "parts").chat(HELLO, PARAMS) == LLM(folder).chat(HELLO, PARAMS)
    (tmp_path / "parts/model-00002-of-00003.gguf").unlink()
    with pytest.raises(SetupError, match=r"00002-of-00003\.gguf cannot be read"):
        LLM(tmp_path / "parts")


def test_a_sentencepiece_vocabulary(folder, tmp_path):
    processor = spm.train(tmp_path)
    ids = range(processor.vocab_size())

    def describe(writer, folder):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([processor.id_to_piece(token) for token in ids])
        writer.add_token_scores([processor.get_score(token) for token in ids])
        writer.add_token_types([2, 3, 3, *(6 if processor.is_byte(token) else 1 for token in ids[3:])])
        writer.add_bos_token_id(1)

    tokenizer = Tokenizer(locate(str(write_gguf(folder, tmp_path / "model.gguf", describe=describe))))
    text = sample_text()[:5000] + " naïve  日本語"
    assert tokenizer.encode(text) == processor.encode(text, add_bos=True)


def test_what_cannot_be_read_is_named(folder, tmp_path):
    file = write_gguf(
        folder, tmp_path / "model.gguf", describe=lambda writer, folder: writer.add_tokenizer_model("rwkv")
    )
    with pytest.raises(SetupError, match=r"'rwkv'.*--tokenizer"):
        LLM(file)
    assert LLM(file, tokenizer=str(folder)).chat(HELLO, PARAMS) == LLM(folder).chat(HELLO, PARAMS)
    data = file.read_bytes()
    damages = {
        "cut off": data[:-99],
        "or damaged": data[:70],
        "'mamba'.*safetensors": data.replace(b"llama", b"mamba"),
        "not a GGUF": b"PK",
    }
    for message, damaged in damages.items():
        file.write_bytes(damaged)
        with pytest.raises(SetupError, match=message):
            LLM(file)
