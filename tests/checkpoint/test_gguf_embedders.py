"""Embedders and rerankers that llama.cpp's converter wrote give their folders' tokens and results."""

from itertools import count

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from benchmarks.peers import llama_cpp_source
from elinvar import LLM, SetupError
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.tasks import read_model
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.convert import convert_model
from tests.fuzz import gguf_headers
from tests.support import encoders, spm, tiny
from tests.support.converter import to_gguf

TEXTS = ["a cat", "The Café's [MASK] 日本 <mask>, ﬁne  dog\n", "one two, is a passage of the query. " * 3]
# The converter reads only the settings that nomic-embed-text was released with.
NOMIC = {
    **dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "n_positions": 2048,
    "activation_function": "swiglu",
}
GEMMA_MODULES = [
    encoders.pooling("mean"),
    encoders.dense(64, 96, "Identity", bias=False),
    encoders.dense(96, 64, "Identity", bias=False),
    encoders.NORMALIZE,
]
EMBEDDERS = {
    "bert": {"modules": [encoders.pooling("cls"), encoders.NORMALIZE]},
    "xlm-roberta": {},
    "modernbert": {"hidden_activation": "silu"},
    "nomic_bert": NOMIC,
    # The converter stores neither of these settings, so they are as llama.cpp takes them to be.
    "gemma3_text": {
        "modules": GEMMA_MODULES,
        "query_pre_attn_scalar": encoders.HEAD_DIM,
        "layer_types": None,
    },
    "qwen3": {},
}


def fit_tokenizer(folder, family):
    """Gives the folder the kind of tokenizer that the converter expects of its family."""
    if family == "xlm-roberta":
        options = {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "byte_fallback": False}
        spm.train(folder, vocab_size=encoders.VOCABULARY - 2, **options)
        (folder / "tokenizer.model").rename(folder / "sentencepiece.bpe.model")
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer_config.json").write_text("{}")
    elif family == "modernbert":
        pieces = [*encoders.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "at"]
        tokenizer = tokenizers.Tokenizer(models.BPE(dict(zip(pieces, count())), [("a", "t")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([*encoders.SPECIAL[:-1], tokenizers.AddedToken("[MASK]", lstrip=True)])
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        tokenizer.save(str(folder / "tokenizer.json"))
    elif family == "gemma3_text":  # The converter cuts off the rows that have no token.
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(
            [f"<{token}>" for token in range(tokenizer.get_vocab_size(), encoders.VOCABULARY)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
    elif family == "distilbert":
        pair = {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 0]}
        tiny.edit_json(folder / "tokenizer.json", post_processor=pair)
    return folder


def scores(model, **options):
    llm = LLM(model, **options)
    return [llm.rerank("Is it {document}?", TEXTS, prompt=prompt) for prompt in (None, 'Say "yes"')]


@pytest.mark.parametrize("family", EMBEDDERS)
def test_an_embedder_has_its_folders_bits(tmp_path, family):
    folder = encoders.write_embedder(tmp_path / "folder", family, **EMBEDDERS[family])
    fit_tokenizer(folder, family)
    file = to_gguf(folder, tmp_path / "model.gguf", sentence_transformers_dense_modules=True)
    assert np.array_equal(LLM(file).embed(TEXTS), LLM(folder).embed(TEXTS))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("xlm-roberta", {}), ("modernbert", {"classifier_pooling": "cls"}), ("distilbert", {})],
)
def test_a_reranker_has_its_folders_bits(tmp_path, family, changes):
    folder = encoders.write_reranker(tmp_path / "folder", family, **changes)
    fit_tokenizer(folder, family)
    assert scores(to_gguf(folder, tmp_path / "model.gguf")) == scores(folder)


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3s_reranker_has_its_template_and_two_rows_for_a_head(tmp_path, tied):
    changes = {"tie_word_embeddings": tied, "max_position_embeddings": 512}
    folder = encoders.write_causal_reranker(tmp_path / "Qwen3-Reranker", **changes)
    tiny.edit_json(folder / "tokenizer_config.json", model_max_length=512)
    found = scores(to_gguf(folder, tmp_path / "model.gguf"))
    expected = scores(folder, task="rerank")
    assert expected[0] != expected[1]
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.score for each in ours] == pytest.approx([each.score for each in theirs], abs=1e-5)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_smaller_file_is_close_and_keeps_its_bits_once_converted(tmp_path, kind):
    folder = fit_tokenizer(encoders.write_embedder(tmp_path / "folder", "xlm-roberta"), "xlm-roberta")
    file = to_gguf(folder, tmp_path / "model.gguf", kind)
    vectors = LLM(file).embed(TEXTS)
    assert (vectors * LLM(folder).embed(TEXTS)).sum(axis=1).min() > 0.999
    convert_model(str(file), tmp_path / "converted", EngineOptions())
    assert np.array_equal(LLM(tmp_path / "converted").embed(TEXTS), vectors)


@pytest.mark.slow
def test_a_real_embedder(tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    file = llama_cpp_source.convert(locate(model).path, tmp_path / "model.gguf", "f32")
    assert np.array_equal(LLM(file).embed(TEXTS), LLM(model).embed(TEXTS))
    file.unlink()


def test_berts_reranker_is_refused_since_the_converter_drops_a_layer(tmp_path):
    file = to_gguf(encoders.write_reranker(tmp_path / "folder"), tmp_path / "model.gguf")
    with pytest.raises(SetupError, match=r"lacks the layer before its score \(cls.weight\).*safetensors"):
        LLM(file)


def test_embedding_gemma_without_its_dense_layers_gets_a_warning(tmp_path, caplog):
    folder = encoders.write_embedder(tmp_path / "folder", "gemma3_text", GEMMA_MODULES)
    fit_tokenizer(folder, "gemma3_text")
    assert not read_model(locate(str(to_gguf(folder, tmp_path / "model.gguf")))).head
    assert "lacks EmbeddingGemma's dense layers" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qwen3.pooling_type": 9}, "pooling_type 9 in .*model.gguf is not supported"),
        ({"qwen3.pooling_type": 4}, "a reranker without its head"),
        ({"qwen3.pooling_type": 1}, "served only with lasttoken"),
    ],
)
def test_pooling_that_is_not_served_is_refused_by_name(tmp_path, changes, message):
    header = gguf_headers.header("qwen3", "gpt2", "F32", changes)
    with pytest.raises(SetupError, match=message):
        LLM(gguf_headers.write_file(tmp_path / "model.gguf", header))


def test_a_prompt_to_continue_gets_no_end_token(tmp_path):
    header = gguf_headers.header("qwen3", "gpt2", "F32", {"tokenizer.ggml.add_eos_token": True})
    tokenizer = Tokenizer(locate(str(gguf_headers.write_file(tmp_path / "model.gguf", header))))
    assert tokenizer.encode("") == [tokenizer.bos_id]
