"""OpenAI's POST /v1/embeddings"""

import base64
import logging
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from elinvar.errors import RequestError
from elinvar.frontend.pooling.options import EmbedOptions
from elinvar.frontend.pooling.results import Floats
from elinvar.server.preparation.bodies import Harmless
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.pooling.bodies import PoolingBody, read_body
from elinvar.server.protocols.pooling.prepared import Prepared
from elinvar.server.serializing import Json, LazyList
from elinvar.text.frames import Frame

_log = logging.getLogger(__name__)

_LANGCHAIN_HINT = (
    "LangChain's OpenAIEmbeddings sends the ids of OpenAI's tokenizer unless it is given "
    "check_embedding_ctx_length=False"
)


class EmbeddingsBody(PoolingBody):
    UNSUPPORTED: ClassVar[Harmless] = PoolingBody.UNSUPPORTED | {
        "embd_normalize": (),
        "embed_dtype": ("float32",),
        "embedding_type": ("float",),
        "embedding_types": (["float"],),
        "endianness": ("native", "little"),
        "input_type": (),
        "instruction": (),
        "late_chunking": (False,),
        "messages": (),
        "normalized": (),
        "output_dimension": (),
        "output_dtype": ("float",),
        "return_multivector": (False,),
        "task": (),
    }

    input: Any = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    """vLLM's earlier name for `use_activation`."""
    add_special_tokens: bool | None = None


@dataclass(frozen=True)
class PreparedEmbeddings(Prepared):
    PROTOCOL = "openai"

    as_base64: bool
    has_bare_ids: bool
    """Whether its token ids lack the special tokens that this model's tokenizer adds."""

    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> Json:
        if self.has_bare_ids:
            _warn_once_of_bare_ids(model.name)
        data = (
            {"object": "embedding", "index": index, "embedding": self._written(row)}
            for index, row in enumerate(rows)
        )
        return self.envelope(model, reply_id) | {"data": LazyList(data)}

    def _written(self, row: Floats) -> object:
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if self.as_base64 else row.tolist()


def read_embeddings(served: ServedModel, data: Data) -> PreparedEmbeddings:
    body = read_body(served, EmbeddingsBody, data)
    options = EmbedOptions(
        **body.text_settings(served),
        dimensions=body.dimensions,
        normalize=body.normalize if body.use_activation is None else body.use_activation,
        add_special_tokens=body.add_special_tokens is not False,
    )
    has_bare_ids = options.add_special_tokens and _has_bare_ids(served, body.input)
    try:
        batch = served.input_processor.embeddings(body.input, options, "input")
    except RequestError as error:
        if has_bare_ids and "token id that" in error.problem:
            raise RequestError(error.field, f"{error.problem}; {_LANGCHAIN_HINT}") from None
        raise
    return PreparedEmbeddings(batch, body.encoding_format == "base64", has_bare_ids)


def _has_bare_ids(served: ServedModel, given: object) -> bool:
    if not (isinstance(given, list) and given and isinstance(given[0], list)):
        return False
    frame = Frame.of_text(served.tokenizer)
    ends = (*given[0][: len(frame.before)], *given[0][len(given[0]) - len(frame.after) :])
    return ends != (*frame.before, *frame.after)


@cache
def _warn_once_of_bare_ids(model_name: str) -> None:
    _log.warning(
        "%s was sent token ids without its special tokens, and embeds them as they are. %s.",
        model_name,
        _LANGCHAIN_HINT,
    )
