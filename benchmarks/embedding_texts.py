"""Real texts of mixed length, as an application would index them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pydoc_data.topics import topics
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from elinvar.checkpoint.locate import locate

QUERY = "How do I catch an exception in Python?"
MAX_TOKENS = 256
"""In an input. It is all-MiniLM's limit, so no engine truncates."""
_LEAST_WORDS = (4, 8, 16, 32, 64, 128)

Run: TypeAlias = Callable[[list[str]], NDArray[np.float32]]
"""An engine with its settings. It gives each text's vector, or its logit as a document for `QUERY`."""


@dataclass(frozen=True)
class Subject:
    """The model that is measured."""

    model: str
    reranks: bool

    @property
    def folder(self) -> str:
        return str(locate(self.model).path)

    def encode(self, texts: list[str]) -> list[Encoding]:
        return self._tokenizer.encode_batch_fast([(QUERY, text) for text in texts] if self.reranks else texts)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(f"{self.folder}/tokenizer.json")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def passages(subject: Subject, count: int) -> dict[str, int]:
    """A seeded sample of runs of paragraphs from Python's language reference, each with its tokens' count.

    They range from a heading to half a page.
    """
    draw = random.Random(0)
    paragraphs = [each.split() for topic in topics.values() for each in topic.split("\n\n")]
    found: dict[str, int] = {}
    while len(found) < count:
        least = draw.choice(_LEAST_WORDS)
        words: list[str] = []
        for paragraph in paragraphs[draw.randrange(len(paragraphs)) :]:
            words += [word for word in paragraph if any(map(str.isalnum, word))]  # Without tables' rules.
            if len(words) >= least:
                break
        text = " ".join(words)
        tokens = len(subject.encode([text])[0])
        if words and tokens <= MAX_TOKENS:
            found[text] = tokens
    return found
