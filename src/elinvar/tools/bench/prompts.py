"""Prompts that are token ids of real text, and that share no prefix."""

import random
from pydoc_data.topics import topics

from elinvar.checkpoint.download import in_download_thread
from elinvar.checkpoint.locate import locate_tokenizer
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.openai_client import Client, ServerError

_TEXT_LENGTH = 120_000
# Enough that even a cache that matches single tokens finds nothing.
_UNIQUE_HEAD = 2


def sample_text() -> str:
    """Python's language reference: English prose that every installation has."""
    return " ".join(" ".join(topics.values()).split())[:_TEXT_LENGTH]


class Prompts:
    """Cuts prompts from a tokenized corpus, each with first tokens of its own."""

    def __init__(self, corpus: list[int], seed: int | None = None) -> None:
        self._corpus = corpus
        self._random = random.Random(seed)
        self._heads = sorted(set(corpus))
        self._random.shuffle(self._heads)
        self._taken = 0

    def take(self, length: int) -> list[int]:
        head = [
            self._heads[self._taken % len(self._heads)],
            *self._random.choices(self._heads, k=_UNIQUE_HEAD - 1),
        ]
        self._taken += 1
        start = self._random.randrange(len(self._corpus))
        return (head + [self._corpus[(start + i) % len(self._corpus)] for i in range(length)])[:length]


async def tokenize_corpus(client: Client, tokenizer: str | None) -> list[int]:
    """The sample text's ids, from `tokenizer`, or else from a /tokenize like vLLM's or llama.cpp's."""
    text = sample_text()
    if tokenizer:
        folder = await in_download_thread(locate_tokenizer, tokenizer)
        return Tokenizer(folder).encode(text, add_special_tokens=False)
    try:
        reply = await client.call("/tokenize", {"model": client.model, "prompt": text, "content": text})
        ids = [int(token) for token in reply["tokens"]]
    except (ServerError, LookupError, TypeError, ValueError) as error:
        raise ServerError(
            f"the server did not tokenize ({error}); name the model's tokenizer with --tokenizer"
        ) from error
    if not ids:
        raise ServerError(
            "the server tokenized a text to nothing; name the model's tokenizer with --tokenizer"
        )
    return ids
