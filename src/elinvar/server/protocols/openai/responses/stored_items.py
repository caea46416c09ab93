"""In the sandbox: items on their way from the store and to it.

An item's id holds its response's, so the store needs no index of items.
"""

import re
from functools import cache
from typing import Any

import msgspec

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.server.errors import ApiError
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.unreadable import without_unreadable_data
from elinvar.server.protocols.openai.responses.errors import not_found
from elinvar.server.serializing import Json
from elinvar.server.store import StoreKey

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})(?P<is_input>i?)(?P<index>[0-9]{1,9})")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
# The event loop looks each one up.
_MAX_LISTS = 4096
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def item_id(response_id: str, kind: str, index: int, is_input: bool = False) -> str:
    prefix = _PREFIXES.get(kind, "item")
    return f"{response_id.replace('resp', prefix)}{'i' if is_input else ''}{index}"


def whole_conversation(served: ServedModel, previous_id: str | None, given: object) -> tuple[list[Any], int]:
    """The previous response's items, then the request's with references resolved; and the first's count."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    own = checks.items("input", given)
    earlier_keys: list[StoreKey] = []
    if previous_id is not None:
        if not _RESPONSE_ID.fullmatch(previous_id):
            raise not_found("Previous response", previous_id)
        earlier_keys = [(previous_id, "input"), (previous_id, "output")]
    references = {index: wanted for index, item in enumerate(own) if (wanted := _referred_id(item))}
    places = {wanted: _place_of(wanted) for wanted in references.values()}
    keys = {*earlier_keys, *(key for key, _ in places.values())}
    if len(keys) > _MAX_LISTS:
        raise RequestError("input", f"has references to more than {_MAX_LISTS} responses")
    stored = served.stored_items(keys)

    @cache
    def items_of(key: StoreKey) -> list[Any]:
        return msgspec.json.decode(stored.get(key, b"[]"), type=list)

    if previous_id is not None and (previous_id, "output") not in stored:
        raise not_found("Previous response", previous_id)
    for index, wanted in references.items():
        key, position = places[wanted]
        if position >= len(items_of(key)):
            raise not_found("Item", wanted)
        own[index] = items_of(key)[position]
    earlier = [item for key in earlier_keys for item in items_of(key)]
    return earlier + own, len(earlier)


def as_stored(response_id: str, items: list[Json]) -> list[Json]:
    """Checked items in the form that `input_items` lists, which gives the same prompt."""
    stored = []
    for index, given in enumerate(items):
        item = given | {"type": given.get("type") or "message"}
        if not item.get("id"):
            item["id"] = item_id(response_id, str(item["type"]), index, is_input=True)
        if item["type"] == "message" and isinstance(item.get("content"), str):
            kind = "output_text" if item.get("role") == "assistant" else "input_text"
            item["content"] = [{"type": kind, "text": item["content"]}]
        for name in ("content", "output"):
            if isinstance(item.get(name), list):
                item[name] = [without_unreadable_data(part) for part in item[name]]
        stored.append(item)
    return stored


def list_input_items(
    served: ServedModel, data: bytes | bytearray, response_id: str, after: str | None, limit: int, order: str
) -> bytearray:
    """A reader without a body, for one page of a response's input."""
    key: StoreKey = (response_id, "input")
    stored = served.stored_items([key])
    if key not in stored:
        raise not_found("Response", response_id)
    items = msgspec.json.decode(stored[key])
    if order == "desc":
        items.reverse()
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise ApiError(400, f"after names {after[:100]!r}, which is not among the items", "after")
        # From an id's last place, so that paging ends even if a client gave one id twice.
        items = items[len(ids) - ids[::-1].index(after) :]
    page = items[:limit]
    return served.write_reply(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": len(items) > limit,
        }
    )


def _referred_id(item: object) -> str | None:
    match item:
        case {"type": "item_reference", "id": str(wanted)}:
            return wanted
        case {"id": str(wanted), **rest} if all(value is None for value in rest.values()):
            return wanted
    return None


def _place_of(wanted: str) -> tuple[StoreKey, int]:
    """The list that holds an item, and its position there."""
    parts = _ITEM_ID.fullmatch(wanted)
    if not parts:
        raise not_found("Item", wanted)
    return (f"resp_{parts['response']}", "input" if parts["is_input"] else "output"), int(parts["index"])
