"""The messages of Chat Completions, with every part as text and every call as a function's."""

from elinvar.errors import RequestError
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.preparation.unreadable import readable_text
from elinvar.server.serializing import Json


def read_messages(left_out: LeftOut, messages: list[Json]) -> list[Json]:
    """A note stands in for an image in the history. One that the user has just sent is refused."""
    roles = [message.get("role") for message in messages[-2:]]
    # Agents pass on a tool's images in a user's message, straight after its result.
    ends_in_question = roles[-1:] == ["user"] and roles != ["tool", "user"]
    read = []
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        is_question = ends_in_question and index == len(messages) - 1
        own = LeftOut() if is_question else left_out
        if "content" in message:
            message = message | {"content": readable_text(own, message["content"], f"{field}.content")}
        if is_question and own.counts:
            raise RequestError(f"{field}.content", f"has {min(own.counts)} input; only text is supported")
        if message.get("audio"):
            raise RequestError(f"{field}.audio", "is not supported")
        if call := message.get("function_call"):
            message = {"tool_calls": [{"function": call}]} | {k: v for k, v in message.items() if v}
        read.append(message)
    return read
