"""In the sandbox: every protocol's readers, and that of the path which two of them share."""

from typing import Any

from elinvar.server.preparation.parsing import Body, Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protocols.pooling import cohere, tei
from elinvar.server.protocols.pooling.cohere import read_rerank
from elinvar.server.protocols.pooling.openai import read_embeddings
from elinvar.server.protocols.pooling.prepared import Prepared
from elinvar.server.protocols.pooling.vllm import read_score

__all__ = ["read_any_rerank", "read_embeddings", "read_rerank", "read_score"]


class _Probe(Body):
    documents: Any = None
    texts: Any = None


def read_any_rerank(served: ServedModel, data: Data) -> Prepared:
    """TEI's body has `texts` where Cohere's has `documents`."""
    probe = parse(served, _Probe, data)
    is_tei = probe.texts is not None and probe.documents is None
    del probe  # It is as large as the body.
    return tei.read_rerank(served, data) if is_tei else cohere.read_rerank(served, data)
