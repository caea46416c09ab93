"""A small SentencePiece tokenizer with byte fallback, like Llama 2's."""

import io

import sentencepiece

from elinvar.tools.bench.prompts import sample_text


def train(folder, **options):
    """Writes tokenizer.model, and returns its processor."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": 600,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    }
    sentences = iter(sample_text()[:30_000].split(". "))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, **settings | options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
