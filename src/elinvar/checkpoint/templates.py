"""Finds the source of a chat template."""

from pathlib import Path

from elinvar.checkpoint.folder import ModelFolder, decode_object, decode_text, read_file
from elinvar.errors import SetupError


def read_template(folder: ModelFolder, name: str = "default") -> str | None:
    """The source of a model's template. It may have a second one, named tool_use."""
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (source := folder.read_text(file)) is not None:
        return _with_plain_newlines(source)
    stored = folder.tokenizer_config.get("chat_template")
    if not stored:
        stored = folder.read_json("chat_template.json").get("chat_template")
    if isinstance(stored, list):
        by_name = {str(each.get("name")): each.get("template") for each in stored if isinstance(each, dict)}
    elif isinstance(stored, dict):
        by_name = stored
    else:
        by_name = {"default": stored}
    source = by_name.get(name)
    return _with_plain_newlines(source) if isinstance(source, str) else None


def read_given_template(given: str) -> str:
    """The source for --chat-template, which is a template or the path of a file that holds one."""
    source: object = given
    if not _is_template(given):
        path = Path(given).expanduser().absolute()
        source = text = decode_text(path, read_file(path) or b"")
        if text and path.suffix == ".json":
            source = decode_object(path, text).get("chat_template")
    if not isinstance(source, str) or not _is_template(source):
        raise SetupError(f"--chat-template {given!r} is neither a Jinja template nor a file with one")
    return _with_plain_newlines(source)


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _with_plain_newlines(source: str) -> str:
    """Jinja reads every kind of line ending as this one."""
    return source.replace("\r\n", "\n").replace("\r", "\n")
