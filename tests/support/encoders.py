"""Small embedders and rerankers of each family, with the same bytes on every machine.

`write_embedder(folder)` and `write_reranker(folder)` give the smallest BERTs. Transformers and
sentence-transformers open every one of them.
"""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny
from tests.support.layouts import expand

LAYERS, HIDDEN, INNER, HEADS, HEAD_DIM, VOCABULARY = 3, 64, 96, 4, 16, 288
MAX_LENGTH = 256
"""Of every model here, in tokens. Most letters are one token each."""
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = ["the", "a", "is", "of", "query", "passage", "one", "two", "cat", "dog"]

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 320,
    "pad_token_id": 1,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": HEAD_DIM, "pad_token_id": 0}
_ROOT_FILES = ("modules.json", "config_sentence_transformers.json")
_EACH = "{0,1,2}"
_ROW, _SQUARE, _UP, _DOWN = (HIDDEN,), (HIDDEN, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)


def _biased(modules):
    """The tensors of modules that each have a weight and a bias."""
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def _unbiased(modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def _bert_tensors(attention, types):
    tables = {"word": VOCABULARY, "position": 320} | ({"token_type": types} if types else {})
    layer = attention | {"intermediate.dense": _UP, "output.dense": _DOWN, "output.LayerNorm": _ROW}
    return {
        **{f"embeddings.{name}_embeddings.weight": (rows, HIDDEN) for name, rows in tables.items()},
        **_biased({f"encoder.layer.{_EACH}.{name}": shape for name, shape in layer.items()}),
        **_biased({"embeddings.LayerNorm": _ROW, "pooler.dense": _SQUARE}),
    }


def _decoder_tensors(norms):
    layer = {
        f"{{{norms}}}_layernorm": _ROW,
        "self_attn.{q,o}_proj": _SQUARE,
        "self_attn.{k,v}_proj": (2 * HEAD_DIM, HIDDEN),
        "self_attn.{q,k}_norm": (HEAD_DIM,),
        "mlp.{gate,up}_proj": _UP,
        "mlp.down_proj": _DOWN,
    }
    layers = {f"layers.{_EACH}.{name}": shape for name, shape in layer.items()}
    return _unbiased(layers | {"embed_tokens": (VOCABULARY, HIDDEN), "norm": _ROW})


_BERT_ATTENTION = {
    "attention.{self.query,self.key,self.value,output.dense}": _SQUARE,
    "attention.output.LayerNorm": _ROW,
}
_BERT_HEAD = _biased({"classifier": (1, HIDDEN)})
_ROBERTA_HEAD = _biased({"classifier.dense": _SQUARE, "classifier.out_proj": (1, HIDDEN)})

# For each model_type: the start of its classes' names, its config, the module that holds it in a reranker,
# its tensors, and those of a reranker's head.
LAYOUTS = {
    "bert": ("Bert", _SIZES | {"type_vocab_size": 2}, "bert", _bert_tensors(_BERT_ATTENTION, 2), _BERT_HEAD),
    "xlm-roberta": (
        "XLMRoberta",
        _SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
        "roberta",
        _bert_tensors(_BERT_ATTENTION, 1),
        _ROBERTA_HEAD,
    ),
    "mpnet": (
        "MPNet",
        _SIZES | {"relative_attention_num_buckets": 32},
        "mpnet",
        _bert_tensors({"attention.attn.{q,k,v,o}": _SQUARE, "attention.LayerNorm": _ROW}, 0)
        | {"encoder.relative_attention_bias.weight": (32, HEADS)},
        _ROBERTA_HEAD,
    ),
    "distilbert": (
        "DistilBert",
        {"vocab_size": VOCABULARY, "dim": HIDDEN, "hidden_dim": INNER, "n_layers": LAYERS, "n_heads": HEADS}
        | {"max_position_embeddings": 320, "pad_token_id": 1},
        "distilbert",
        _unbiased({"embeddings.word_embeddings": (VOCABULARY, HIDDEN)})
        | _unbiased({"embeddings.position_embeddings": (320, HIDDEN)})
        | _biased(
            {
                "embeddings.LayerNorm": _ROW,
                f"transformer.layer.{_EACH}.attention.{{q,k,v,out}}_lin": _SQUARE,
                f"transformer.layer.{_EACH}.{{sa,output}}_layer_norm": _ROW,
                f"transformer.layer.{_EACH}.ffn.lin1": _UP,
                f"transformer.layer.{_EACH}.ffn.lin2": _DOWN,
            }
        ),
        _BERT_HEAD | _biased({"pre_classifier": _SQUARE}),
    ),
    "modernbert": (
        "ModernBert",
        _SIZES
        | {"local_attention": 20, "global_attn_every_n_layers": 2}
        | {"global_rope_theta": 50000.0, "local_rope_theta": 300.0}
        | dict.fromkeys(("bos_token_id", "cls_token_id"), 0)
        | dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
        "model",
        _unbiased(
            {
                "embeddings.tok_embeddings": (VOCABULARY, HIDDEN),
                "{embeddings.norm,final_norm,layers.1.attn_norm,layers.2.attn_norm}": _ROW,
                f"layers.{_EACH}.attn.Wqkv": (3 * HIDDEN, HIDDEN),
                f"layers.{_EACH}.attn.Wo": _SQUARE,
                f"layers.{_EACH}.mlp_norm": _ROW,
                f"layers.{_EACH}.mlp.Wi": (2 * INNER, HIDDEN),
                f"layers.{_EACH}.mlp.Wo": _DOWN,
            }
        ),
        _BERT_HEAD | _unbiased({"head.dense": _SQUARE, "head.norm": _ROW}),
    ),
    "nomic_bert": (
        "NomicBert",
        _SIZES | {"type_vocab_size": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
        "nomic_bert",
        _unbiased(
            {
                "embeddings.word_embeddings": (VOCABULARY, HIDDEN),
                "embeddings.token_type_embeddings": (2, HIDDEN),
                f"encoder.layers.{_EACH}.attn.Wqkv": (3 * HIDDEN, HIDDEN),
                f"encoder.layers.{_EACH}.attn.out_proj": _SQUARE,
                f"encoder.layers.{_EACH}.mlp.{{fc11,fc12}}": _UP,
                f"encoder.layers.{_EACH}.mlp.fc2": _DOWN,
            }
        )
        | _biased({"emb_ln": _ROW, f"encoder.layers.{_EACH}.{{norm1,norm2}}": _ROW}),
        _BERT_HEAD | _biased({"nomic_bert.pooler.dense": _SQUARE}),
    ),
    "gemma3_text": (
        "Gemma3Text",
        _GROUPED
        | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 20, "sliding_window": 24}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
        | {"rope_theta": 50000.0, "rope_local_base_freq": 300.0},
        "model",
        _decoder_tensors("input,post_attention,pre_feedforward,post_feedforward"),
        None,
    ),
    "qwen3": (
        "Qwen3",
        _GROUPED | {"tie_word_embeddings": True, "rope_theta": 50000.0},
        "model",
        _decoder_tensors("input,post_attention"),
        {"score.weight": (1, HIDDEN)},
    ),
}
EMBEDDERS = list(LAYOUTS)
RERANKERS = [family for family, (*_, head) in LAYOUTS.items() if head]


def write_embedder(folder, family="bert", modules=None, pipeline=None, **changes):
    """A sentence-transformers folder, which by default takes the mean (Qwen3: the last row) and normalizes.

    `modules` are those after the Transformer, and `pipeline` is config_sentence_transformers.json, such as
    `{"prompts": {"query": "query: "}}`. `changes` go into config.json.
    """
    write_backbone(folder, family, **changes)
    if modules is None:
        modules = [pooling("lasttoken" if family == "qwen3" else "mean"), NORMALIZE]
    return write_modules(folder, modules, pipeline)


def write_backbone(folder, family="bert", **changes):
    """A checkpoint without a head, and without sentence-transformers' files."""
    name, config, _, tensors, _ = LAYOUTS[family]
    return _write(folder, family, config | {"architectures": [f"{name}Model"]} | changes, tensors)


def write_reranker(folder, family="bert", **changes):
    """A checkpoint for sequence classification with one label. Its own score is the sigmoid of its logit."""
    name, config, holder, tensors, head = LAYOUTS[family]
    config = config | {"architectures": [f"{name}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    tensors = {f"{holder}.{name}": shape for name, shape in tensors.items()} | head
    return _write(folder, family, config | changes, tensors)


def write_causal_reranker(folder, **changes):
    """A Qwen3 that answers yes or no. Only `task="rerank"` says that it is a reranker."""
    _, config, _, tensors, _ = LAYOUTS["qwen3"]
    config = config | {"architectures": ["Qwen3ForCausalLM"]} | changes
    tensors = {f"model.{name}": shape for name, shape in tensors.items()}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = (VOCABULARY, HIDDEN)
    return _write(folder, "qwen3", config, tensors)


NORMALIZE = ("Normalize", None, {})


def pooling(mode, **settings):
    """A module: its class, its config and its tensors."""
    return "Pooling", {"word_embedding_dimension": HIDDEN, "pooling_mode": mode} | settings, {}


def dense(inputs, outputs, activation="Tanh", bias=True, **settings):
    config = {"in_features": inputs, "out_features": outputs, "bias": bias} | settings
    tensors = (_biased if bias else _unbiased)({"linear": (outputs, inputs)})
    if settings.get("use_residual") and inputs != outputs:
        tensors["residual.weight"] = (outputs, inputs)
    return "Dense", config | {"activation_function": f"torch.nn.{activation}"}, tensors


def layer_norm(size):
    return "LayerNorm", {"dimension": size}, _biased({"norm": (size,)})


def write_modules(folder, modules, pipeline=None, **transformer):
    """Adds sentence-transformers' files, as its older versions wrote them."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, tensors) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        listed.append(
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.{package}.{kind}",
            }
        )
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(_random_tensors(tensors, seed=index), folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    settings = {"max_seq_length": MAX_LENGTH, "do_lower_case": False} | transformer
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(pipeline or {}))
    return folder


def nest(folder):
    """Moves the Transformer module into a subfolder, as the first versions of sentence-transformers did."""
    own = [file for file in folder.glob("*.*") if file.name not in _ROOT_FILES]
    (folder / "0_Transformer").mkdir()
    for file in own:
        file.rename(folder / "0_Transformer" / file.name)
    (folder / "config.json").write_text('{"__version__": "0.3.0"}')
    modules = json.loads((folder / "modules.json").read_text())
    modules[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def _write(folder, family, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    weights = _random_tensors(tensors, norm_weight=0 if family == "gemma3_text" else 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": family} | config))
    has_types = config.get("type_vocab_size") == 2
    if family in ("qwen3", "gemma3_text"):
        settings = _write_bpe(folder, family)
    else:
        settings = _write_wordpiece(folder, has_types)
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": MAX_LENGTH,
        "model_input_names": ["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _random_tensors(patterns, seed=0, norm_weight=1):
    shapes = {name: shape for pattern, shape in patterns.items() for name in expand(pattern)}
    generator = np.random.Generator(np.random.PCG64(seed))
    tensors = {}
    for name, shape in sorted(shapes.items()):
        values = generator.integers(-1024, 1024, shape).astype(np.float32) / np.float32(4096)
        if "relative_attention_bias" in name:
            values *= 8  # So that a wrong bucket shows.
        tensors[name] = values + norm_weight * (len(shape) == 1 and name.endswith(".weight"))
    return tensors


def _write_wordpiece(folder, has_types):
    characters = string.ascii_lowercase + string.digits
    pieces = [*SPECIAL, *characters, *string.punctuation, *(f"##{each}" for each in characters), *WORDS]
    vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(SPECIAL)
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair=pair, special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return {f"{token[1:-1].lower()}_token": token for token in SPECIAL}


def _write_bpe(folder, family):
    """Qwen3's embedders end a text with their padding token, and EmbeddingGemma's has both ends."""
    merges = [*tiny.MERGES, ("n", "o"), ("y", "e"), ("ye", "s")]
    pieces = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*tiny.SPECIAL, "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|pad|>" if family == "qwen3" else "<|start|> $A <|end|>",
        special_tokens=[(text, token) for token, text in enumerate(tiny.SPECIAL)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"pad_token": "<|pad|>", "eos_token": "<|end|>"} | (
        {} if family == "qwen3" else {"bos_token": "<|start|>"}
    )
