"""Each family's embedders and rerankers, against sentence-transformers on small checkpoints."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from elinvar import LLM, SamplingParams, SetupError
from elinvar.checkpoint.folder import ModelFolder
from elinvar.model.families import ENCODERS
from elinvar.model.loading.loader import read_model
from tests.support import encoders, tiny
from tests.support.references import QUERY, TEXTS, assert_close, cross_encoder, scores, sentence_transformer

PAIRS = [(QUERY, text) for text in TEXTS]
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
OWN_TEMPLATE = (
    "{% for message in messages %}{% if message.role in ['system', 'query', 'document'] %}"
    "<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<think>{% endif %}"
)


def tolerance(family):
    """A causal model keeps its keys and values in 16 bits."""
    return 2e-3 if family == "qwen3" else 2e-5


def embed(folder, **options):
    return LLM(folder, threads=1, **options).embed(TEXTS, progress=False)


def rename_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({rename(name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")


def test_every_encoder_has_a_small_checkpoint():
    assert ENCODERS.keys() - encoders.EMBEDDERS == {"roberta", "camembert"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in encoders.EMBEDDERS),
        ("xlm-roberta", {"model_type": "roberta", "pad_token_id": 4}),
        ("xlm-roberta", {"model_type": "camembert"}),
        ("bert", {"hidden_act": "relu", "layer_norm_eps": 1e-2}),
        ("bert", {"hidden_act": "gelu_new"}),
        ("modernbert", {"layer_types": ["sliding_attention"] * 3, "local_attention": 7}),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("gemma3_text", {"sliding_window": 7}),
    ],
)
def test_vectors_match(tmp_path, family, changes):
    modes = "lasttoken" if family == "qwen3" else ["cls", "mean"]
    encoders.write_embedder(tmp_path, family, [encoders.pooling(modes)], **changes)
    assert_close(embed(tmp_path), sentence_transformer(tmp_path).encode(TEXTS), 5 * tolerance(family))


@pytest.mark.parametrize("family", [family for family in encoders.EMBEDDERS if family != "qwen3"])
def test_a_last_layer_for_the_first_token_alone_gives_the_same_bits(tmp_path, family):
    alone = encoders.write_embedder(tmp_path / "alone", family, [encoders.pooling("cls")])
    both = encoders.write_embedder(tmp_path / "both", family, [encoders.pooling(["cls", "mean"])])
    assert np.array_equal(embed(alone), embed(both)[:, : encoders.HIDDEN])


@pytest.mark.parametrize("family", encoders.EMBEDDERS)
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_vector_has_the_same_bits_alone_and_in_any_order(tmp_path, family, quantization):
    llm = LLM(encoders.write_embedder(tmp_path, family), quantization=quantization, threads=1)
    together = llm.embed(TEXTS[::-1], progress=False)[::-1]
    assert np.array_equal(together, [llm.embed(text, progress=False) for text in TEXTS])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in encoders.RERANKERS if family != "qwen3"),
        ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("bert", {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}),
    ],
)
def test_scores_match(tmp_path, family, changes):
    encoders.write_reranker(tmp_path, family, **changes)
    assert_close(scores(LLM(tmp_path, threads=1)), cross_encoder(tmp_path).predict(PAIRS), tolerance(family))


def test_modernbert_with_every_bias_matches(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
    model = AutoModelForSequenceClassification.from_pretrained(
        encoders.write_reranker(tmp_path, "modernbert", **biases)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.uniform_(-0.25, 0.25, generator=generator)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    assert_close(scores(LLM(tmp_path, threads=1)), cross_encoder(tmp_path).predict(PAIRS), 2e-5)


def test_a_pair_has_no_token_types_if_the_tokenizer_sends_none(tmp_path):
    encoders.write_reranker(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert_close(scores(LLM(tmp_path, threads=1)), cross_encoder(tmp_path).predict(PAIRS), 2e-5)


@pytest.mark.parametrize("kind", ["tied", "untied", "classifier"])
def test_a_qwen3_reranker_without_a_template_gets_the_prompt_that_it_was_trained_on(tmp_path, kind):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    long = {"max_position_embeddings": 1024}
    if kind == "classifier":
        encoders.write_reranker(tmp_path, "qwen3", **long)
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    else:
        encoders.write_causal_reranker(tmp_path, tie_word_embeddings=kind == "tied", **long)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", chat_template=tiny.TEMPLATE, model_max_length=1024)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def logit(instruction, document):
        text = QWEN3_PROMPT.format(instruction, QUERY, document)
        with torch.no_grad():
            logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits[0]
        return float(logits[0] if kind == "classifier" else logits[-1, yes] - logits[-1, no])

    llm = LLM(tmp_path, task=None if kind == "classifier" else "rerank", threads=1)
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    logits = np.array([logit(usual, text) for text in TEXTS])
    assert_close(scores(llm), 1 / (1 + np.exp(-logits)), 2e-3)
    logits = np.array([logit("Find cats", text) for text in TEXTS])
    assert_close(scores(llm, prompt="Find cats", raw_scores=True), logits, 1e-2)


@pytest.mark.parametrize("no", [268, None])
def test_a_causal_cross_encoder_is_read_from_its_own_files(tmp_path, no):
    folder = encoders.write_causal_reranker(tmp_path)
    (folder / "chat_template.jinja").write_text(OWN_TEMPLATE)
    output = {"method": "forward", "method_output_name": "logits"}
    encoders.write_modules(
        folder,
        [("LogitScore", {"true_token_id": 269, "false_token_id": no}, {})],
        {"model_type": "CrossEncoder", "prompts": {"query": "Cats"}, "default_prompt_name": "query"}
        | {"activation_fn": "torch.nn.modules.linear.Identity"},
        transformer_task="text-generation",
        modality_config={"text": output, "message": output | {"format": "flat"}},
        module_output_name="causal_logits",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    assert_close(scores(LLM(folder, threads=1)), cross_encoder(folder).predict(PAIRS), 1e-2)


def test_a_causal_model_whose_template_knows_pairs_reranks_without_further_files(tmp_path):
    (encoders.write_causal_reranker(tmp_path) / "chat_template.jinja").write_text(OWN_TEMPLATE)
    ours = scores(LLM(tmp_path, task="rerank", threads=1))
    assert_close(ours, cross_encoder(tmp_path).predict(PAIRS), 2e-3)


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("qwen3", lambda name: f"model.{name}"),
        (
            "bert",
            lambda name: "bert." + name.replace("Norm.weight", "Norm.gamma").replace("m.bias", "m.beta"),
        ),
    ],
)
def test_other_names_of_tensors_change_nothing(tmp_path, family, rename):
    before = LLM(encoders.write_embedder(tmp_path, family), threads=1)
    rename_tensors(tmp_path, rename)
    after = LLM(tmp_path, threads=1)
    assert after.fingerprint == before.fingerprint
    assert np.array_equal(after.embed(TEXTS), before.embed(TEXTS))


@pytest.mark.parametrize("family", [family for family in encoders.RERANKERS if family != "qwen3"])
def test_a_masked_language_model_as_transformers_saves_it_is_pooled_by_its_mean(tmp_path, family):
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(encoders.write_backbone(tmp_path, family))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_close(embed(tmp_path), sentence_transformer(tmp_path).encode(TEXTS), 1e-4)


@pytest.mark.parametrize("family", encoders.RERANKERS)
def test_a_reranker_can_be_served_as_an_embedder(tmp_path, family):
    assert embed(encoders.write_reranker(tmp_path, family), task="embed").shape == (5, encoders.HIDDEN)


NOMIC_AS_RELEASED = {
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "activation_function": "swiglu",
    "vocab_size": encoders.VOCABULARY,
    "n_embd": encoders.HIDDEN,
    "n_inner": encoders.INNER,
    "n_head": encoders.HEADS,
    "n_layer": encoders.LAYERS,
    "n_positions": 320,
    "max_trained_positions": 300,
    "layer_norm_epsilon": 1e-12,
    "type_vocab_size": 2,
    "rotary_emb_base": 700,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": None,
    "scale_attn_weights": True,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
}


@pytest.mark.parametrize(
    ("changes", "positions"),
    [
        ({}, 320),
        ({"rotary_scaling_factor": 2}, 300),
        ({"max_position_embeddings": 300}, 320),
        ({"max_position_embeddings": 300, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 300),
    ],
)
def test_nomic_s_released_config_is_the_native_one(tmp_path, changes, positions):
    native = embed(encoders.write_embedder(tmp_path, "nomic_bert"))
    (tmp_path / "config.json").write_text(json.dumps(NOMIC_AS_RELEASED | changes))
    assert np.array_equal(embed(tmp_path), native)
    assert read_model(ModelFolder(tmp_path)).max_positions == positions


def test_an_embedder_that_is_a_decoder_still_generates_when_told_to(tmp_path):
    def generate(**options):
        llm = LLM(tmp_path, threads=1, **options)
        [output] = llm.generate([[5, 6, 7]], SamplingParams(max_tokens=8, seed=1, logprobs=1))
        return llm.fingerprint, output.outputs[0].logprobs

    encoders.write_backbone(tmp_path, "qwen3")
    plain = generate()
    encoders.write_embedder(tmp_path, "qwen3")
    assert generate(task="generate") == plain
    (tmp_path / "modules.json").write_text("[{")
    assert generate(task="generate") == plain


@pytest.mark.parametrize(
    ("family", "changes", "task", "message"),
    [
        ("bert", {"position_embedding_type": "alibi"}, None, 'position_embedding_type "alibi"'),
        ("bert", {"is_decoder": True}, None, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, None, "hidden_act 'mish'"),
        ("bert", {"num_attention_heads": 5}, None, "no multiple of 5 heads"),
        ("bert", {"num_hidden_layers": 2}, None, "no use for: 'encoder.layer.2"),
        ("bert", {"num_hidden_layers": 4}, None, "lack the tensor encoder.layer.3.attention.self.query"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, None, "BertForTokenClassification"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, None, "has 2 labels"),
        ("bert", {}, "rerank", "no head that scores a pair"),
        ("bert", {}, "generate", "cannot generate text"),
        ("distilbert", {"activation": "mish"}, None, "activation 'mish'"),
        ("xlm-roberta", {"pad_token_id": 400}, None, "texts start at 401"),
        ("mpnet", {"relative_attention_num_buckets": 64}, None, "relative_attention_num_buckets 64"),
        ("nomic_bert", {"moe_every_n_layers": 2}, None, "moe_every_n_layers"),
        ("nomic_bert", {"prenorm": True}, None, "prenorm true"),
        ("gemma3_text", {}, "generate", "cannot generate text"),
        ("qwen3", {"is_causal": False}, "embed", "is_causal false"),
        ("qwen3", {"model_type": "llama"}, "rerank", 'no roles "query" and "document"'),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, family, changes, task, message):
    with pytest.raises(SetupError, match=message):
        LLM(encoders.write_backbone(tmp_path, family, **changes), task=task, threads=1)
