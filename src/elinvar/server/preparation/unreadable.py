"""The text of any protocol's content. A note stands in for each part that a text model cannot read.

An agent sends its whole history on each turn, so refusing one image would end its conversation for good.
"""

import base64
import re
from typing import Any

from elinvar.errors import RequestError
from elinvar.server.preparation.left_out import LeftOut
from elinvar.text.chat.messages import TEXT_PART_TYPES

_NOUNS = {
    **dict.fromkeys(["image", "image_url", "image_embeds", "input_image", "computer_screenshot"], "image"),
    **dict.fromkeys(["audio", "audio_url", "input_audio", "output_audio"], "audio"),
    **dict.fromkeys(["video", "video_url", "input_video"], "video"),
    **dict.fromkeys(["document", "file", "input_file"], "file"),
}
_TEXT_DATA_URL = re.compile(r"data:(text/[^;,]+|application/(json|xml|yaml))(;[^;,]+)*;base64,")
_MAX_TYPE_CHARS = 40


def readable_text(left_out: LeftOut, content: object, field: str) -> str:
    """The text of a content that is null, a string, or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of parts")
    return "\n".join(_part_text(left_out, part, field) for part in content)


def note_for(left_out: LeftOut, kind: str) -> str:
    """The note that stands in for a part or an item of a type. It is logged as left out."""
    noun = _NOUNS.get(kind, kind[:_MAX_TYPE_CHARS])
    left_out.add(noun)
    return f"[{noun} left out: this model cannot read it]"


def without_unreadable_data(part: Any) -> Any:
    """A part as it is worth keeping: one that only gives a note loses its data, and gives the same note."""
    match part:
        case {"type": "input_image" | "input_audio" | "input_file"}:
            left_out = LeftOut()
            _part_text(left_out, part, "")
            if left_out.counts:
                return {name: part[name] for name in ("type", "detail", "filename") if name in part}
    return part


def _part_text(left_out: LeftOut, part: Any, field: str) -> str:
    match part:
        case str(text) | {"type": str(), "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _headed(text, part.get("title"), part.get("context"))
        case {"type": "document", "source": {"type": "content", "content": inner}}:
            return _headed(readable_text(left_out, inner, field), part.get("title"), part.get("context"))
        case {"type": "search_result", "content": inner}:
            return _headed(readable_text(left_out, inner, field), part.get("title"), part.get("source"))
        case {"type": "compaction" | "mcp_tool_result", "content": str() | list() as inner}:
            return readable_text(left_out, inner, field)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"You can now call: {name}"
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            decoded = _text_in(file.get("file_data"))
            return note_for(left_out, "file") if decoded is None else _headed(decoded, file.get("filename"))
        case {"type": str(kind)} if kind not in TEXT_PART_TYPES:
            return note_for(left_out, kind)
    raise RequestError(field, 'has a part that is not of the form {"type": "text", "text": ...}')


def _headed(text: str, *headings: object) -> str:
    return "\n".join([*(heading for heading in headings if heading and isinstance(heading, str)), text])


def _text_in(data_url: object) -> str | None:
    """The text of a file that comes as a data URL, if it is one of text."""
    if not isinstance(data_url, str) or not (header := _TEXT_DATA_URL.match(data_url)):
        return None
    try:
        return base64.b64decode(data_url[header.end() :]).decode("utf-8-sig")
    except ValueError:
        return None
