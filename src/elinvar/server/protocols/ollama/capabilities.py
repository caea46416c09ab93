"""What a model can do, in Ollama's words."""

from elinvar.server.preparation.served_model import ServedModel
from elinvar.text.chat.formats import detect_thinking_format
from elinvar.text.infill import Infill


def capabilities(served: ServedModel) -> list[str]:
    """A reranker has none that Ollama knows, so its clients offer it for nothing."""
    if served.info.task != "generate":
        return ["embedding" if served.info.task == "embed" else "reranking"]
    found = ["completion"]
    if served.input_processor.templates:
        found.append("tools")  # Where the template has no place for them, the system message has.
    if Infill.of(served.tokenizer):
        found.append("insert")
    if can_think(served):
        found.append("thinking")
    return found


def can_think(served: ServedModel) -> bool:
    return detect_thinking_format(served.input_processor.templates.default_source or "") is not None
