"""A digest of what a tokenizer does, which does not depend on how its file was saved."""

from typing import Any

import msgspec
import xxhash

from elinvar.checkpoint.disk_cache import cached_by_key
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.tokenizer_files import tokenizer_json

# Truncation and padding are switched off, so they are left out.
_STAGES = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder")
# A model's switches that are off unless a file says otherwise. Older files do not have them.
_SWITCHES = ("fuse_unk", "byte_fallback", "ignore_merges")


def tokenizer_digest(folder: ModelFolder) -> str:
    """The digest of a valid tokenizer. A large one is slow to parse, so it is cached, by its text."""
    text = tokenizer_json(folder)
    return str(cached_by_key(["digest", text], lambda: _digest(msgspec.json.decode(text))))


def _digest(content: dict[str, Any]) -> str:
    stages = {stage: content.get(stage) for stage in _STAGES}
    match stages["pre_tokenizer"]:
        case {"type": "Sequence", "pretokenizers": [only]}:
            stages["pre_tokenizer"] = only
    model = {
        key: value
        for key, value in content["model"].items()
        if value is not None and (value or key not in _SWITCHES)
    }
    # Older files have "a b" for the pair ["a", "b"].
    model["merges"] = [each.split(" ") if isinstance(each, str) else each for each in model.get("merges", ())]
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([_without_nulls(stages), model], order="sorted"))


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value
