"""The names that columns and keys go by, which depend on what the model is for. All are `simplified`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from elinvar.request.pooling import Task
from elinvar.sampling.params import FORMATS
from elinvar.server.protocols.openai.bodies import ChatBody, CompletionBody


@lru_cache(maxsize=1024)
def simplified(name: str) -> str:
    """The same for Max Tokens, maxTokens and max_tokens."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


@dataclass(frozen=True)
class Vocabulary:
    noun: str
    """What a row's text is called."""
    prompts: frozenset[str]
    """The names for that text."""
    examples: str
    """Some of them, for a message."""
    fields: dict[str, str]
    """By name: the request field that it stands for."""
    documents: frozenset[str] = frozenset()
    """The names for a reranker's second text."""


def _by_name(fields: Iterable[str]) -> dict[str, str]:
    return {simplified(field): field for field in fields}


PLURALS = ("prompts", "questions", "queries", "instructions", "inputs", "texts")
SYSTEM_NAMES = ("system", "systemprompt", "systemmessage")
_SINGULARS = ("prompt", "question", "query", "instruction", "input", "text", "message")
_COMPOUNDS = ("userprompt", "usermessage", "userinput", "prompttext", "inputtext", "questiontext")
PROMPT_NAMES = frozenset((*_SINGULARS, *_COMPOUNDS, *PLURALS))
_PASSAGES = (
    *("document", "doc", "passage", "chunk", "content", "sentence"),
    *("documents", "docs", "passages", "chunks", "contents", "sentences"),
    *("documenttext", "passagetext", "pagecontent"),
)
_QUERIES = ("query", "queries", "question", "questions", "prompt", "querytext", "questiontext")
_REQUEST_FIELDS = {
    *(name for body in (ChatBody, CompletionBody) for name in (*body.model_fields, *body.UNSUPPORTED)),
    *FORMATS,
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
} - {"prompt", "model", "stream", "stream_options"}
_POOLING_FIELDS = ("truncate", "truncate_prompt_tokens", "truncation_side", "prompt_name")

VOCABULARIES: dict[Task, Vocabulary] = {
    "generate": Vocabulary(
        "prompt",
        PROMPT_NAMES,
        "prompt, question, text or input",
        _by_name(_REQUEST_FIELDS) | dict.fromkeys(SYSTEM_NAMES, "system") | {"maxnewtokens": "max_tokens"},
    ),
    "embed": Vocabulary(
        "text",
        PROMPT_NAMES | {*_PASSAGES},
        "text, input, sentence or document",
        _by_name((*_POOLING_FIELDS, "dimensions", "encoding_format", "normalize")),
    ),
    "rerank": Vocabulary(
        "query",
        frozenset((*_QUERIES, "text1", "sentence1")),
        "query or question",
        _by_name((*_POOLING_FIELDS, "top_n", "return_documents", "use_activation", "instruction")),
        documents=frozenset((*_PASSAGES, "text", "texts", "context", "answer", "text2", "sentence2")),
    ),
}
