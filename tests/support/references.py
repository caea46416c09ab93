"""What sentence-transformers makes of a model, beside what Elinvar does."""

import numpy as np

# The long ones reach past every window, and past MPNet's last bucket.
TEXTS = [
    "one",
    "The cat is a dog of two.",
    "query: How far is it from here to there, and back again? " * 3,
    "Ünïcode, 12 + 34 = 46; yes or no!",
    " ".join(f"w{index * index % 97}" for index in range(50)),
]
QUERY = "Where is the cat?"


def sentence_transformer(model, **options):
    import torch
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32}, **options)


def cross_encoder(model, **options):
    import torch
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model), device="cpu", model_kwargs={"dtype": torch.float32}, **options)


def scores(llm, query=QUERY, documents=TEXTS, **options):
    """In the order of the documents."""
    ranked = llm.rerank(query, documents, progress=False, **options)
    return np.array([each.score for each in sorted(ranked, key=lambda each: each.index)])


def assert_close(ours, theirs, tolerance):
    assert ours.shape == theirs.shape
    assert abs(ours - theirs).max() <= tolerance
    assert abs(theirs - theirs[0]).max() > 10 * tolerance, "the texts must differ by more than the tolerance"
