"""What the names of a table's columns, or of a JSON row's keys, stand for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from elinvar.errors import RequestError
from elinvar.server.serializing import Json
from elinvar.tools.batch.options import Reading
from elinvar.tools.batch.reading.vocabulary import VOCABULARIES, simplified

_MAX_LISTED = 12
_ID_NAMES = ("customid", "id")


@dataclass(frozen=True)
class Columns:
    """Names as the file spells them."""

    prompt: tuple[str, ...]
    """Those of the prompt, an embedder's text or a reranker's query. Empty if the row has `messages`."""
    document: tuple[str, ...]
    """Empty unless the model is a reranker."""
    fields: dict[str, str]
    """By name: the request field that it stands for."""
    unused: tuple[str, ...]

    def rename(self, values: Json) -> Json:
        """A row's texts and settings, under their proper names."""
        renamed = {field: values[name] for name, field in self.fields.items() if name in values}
        return renamed | _joined("prompt", self.prompt, values) | _joined("document", self.document, values)


def find_columns(names: Sequence[str], options: Reading) -> Columns:
    """Raises `RequestError` unless it is clear where the texts are."""
    prompt = _prompt_names(names, options)
    document = _document_names([name for name in names if name not in prompt], options)
    taken = {*prompt, *document, id_name(names, options)}
    by_field: dict[str, str] = {}
    for name in names:
        field = VOCABULARIES[options.task].fields.get(simplified(name))
        if options.has_adapters and simplified(name) == "model":
            field = "model"
        if field == "messages" and prompt:
            continue
        if field and name not in taken and (field not in by_field or name == field):
            by_field[field] = name
    taken.update(by_field.values())
    unused = tuple(name for name in names if name and name not in taken)
    return Columns(prompt, document, {name: field for field, name in by_field.items()}, unused)


def id_name(names: Sequence[str], options: Reading) -> str | None:
    wanted = [options.id_column] if options.id_column else ["custom_id", "id"]
    return next((name for each in wanted if (name := _find(each, names)) is not None), None)


def names_a_prompt(name: str, options: Reading) -> bool:
    if options.prompt_column:
        return simplified(name) in map(simplified, options.prompt_column)
    if simplified(name) == "messages":
        return options.task == "generate"
    return simplified(name) in VOCABULARIES[options.task].prompts


def is_known(name: str, options: Reading) -> bool:
    vocabulary = VOCABULARIES[options.task]
    known = (vocabulary.prompts, vocabulary.documents, vocabulary.fields, _ID_NAMES)
    return any(simplified(name) in names for names in known)


def listed(names: Iterable[str]) -> str:
    """A file's own words, for a message."""
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names]
    return ", ".join(shown[:_MAX_LISTED]) + (" and more" if len(shown) > _MAX_LISTED else "")


def _joined(field: str, names: Sequence[str], values: Json) -> Json:
    parts = [values[name] for name in names if values.get(name) is not None]
    if len(parts) <= 1:
        return {field: parts[0]} if parts else {}
    if not all(isinstance(part, str) for part in parts):
        raise RequestError(field, f"can be joined from {listed(names)} only if all are text")
    return {field: "\n\n".join(part for part in parts if part)}


def _prompt_names(names: Sequence[str], options: Reading) -> tuple[str, ...]:
    if options.prompt_column:
        return _chosen("--prompt-column", options.prompt_column, names)
    vocabulary = VOCABULARIES[options.task]
    generates = options.task == "generate"
    if generates and "messages" in names:
        return ()
    # Any column of texts may be meant for an embedder, so none of its names goes before the others.
    if options.task != "embed" and (name := _find(vocabulary.noun, names)) is not None:
        return (name,)
    found = _guessed(vocabulary.noun, vocabulary.prompts, "--prompt-column", names)
    if not found and not (generates and _find("messages", names) is not None):
        wanted = "prompt, messages or body" if generates else vocabulary.noun
        raise _lacking(wanted, "--prompt-column", names)
    return found


def _document_names(names: Sequence[str], options: Reading) -> tuple[str, ...]:
    if options.task != "rerank":
        return ()
    if options.document_column:
        return _chosen("--document-column", options.document_column, names)
    if (name := _find("document", names)) is not None:
        return (name,)
    found = _guessed("document", VOCABULARIES["rerank"].documents, "--document-column", names)
    if not found:
        raise _lacking("document beside its query", "--document-column", names)
    return found


def _chosen(flag: str, wanted_names: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    found = []
    for wanted in wanted_names:
        if (name := _find(wanted, names)) is None:
            raise RequestError(flag, f"{wanted!r} is not among {listed(names)}")
        found.append(name)
    return tuple(found)


def _guessed(noun: str, synonyms: frozenset[str], flag: str, names: Sequence[str]) -> tuple[str, ...]:
    """The only name that is among the synonyms, or none."""
    found = tuple(name for name in names if simplified(name) in synonyms)
    if len(found) > 1:
        raise RequestError("row", f"could have its {noun} in any of {listed(found)}; choose with {flag}")
    return found


def _lacking(what: str, flag: str, names: Sequence[str]) -> RequestError:
    among = f" among {listed(names)}" if names else ""
    return RequestError("row", f"has no {what}{among}; name one with {flag}")


def _find(wanted: str, names: Sequence[str]) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if simplified(name) == simplified(wanted)), None)
