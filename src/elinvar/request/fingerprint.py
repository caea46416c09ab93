"""The fingerprint: a name for everything besides a request that decides its answer.

docs/exactness.md describes it. Each digest is of JSON whose keys are written out, so no name in the
code can change it, and tests/release/test_fingerprints.py pins them all. What is added later must be
left out where it has no effect.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.checkpoint.tokenizer_digest import tokenizer_digest
from elinvar.errors import SetupError
from elinvar.model.loading.tasks import read_pooling
from elinvar.request.defaults import sampling_defaults
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer

PARTS = ("served weights", "tokenizer", "end tokens", "chat template", "defaults")
"""What the digests after the base stand for, in their order."""
NATIVE = "native"
"""The recipe of weights that keep a quantized format which release 0.1.0 would have widened."""
TODAY = "today"
"""The date of a template that reads the clock."""

# Raise this whenever a change alters any bit of an answer with an adapter.
_LORA_VERSION = 1

_FORM = re.compile(
    r"(?P<base>.*?)(-(?P<digests>[0-9a-f]{8}(\.[0-9a-f]{8})+))?(-(?P<adapter>lora\d+\.[0-9a-f]+))?(-date\.(?P<date>.+))?"
)
_GPU_ARITHMETIC = re.compile(r"elinvar-cuda(?P<version>\d+)\.[^-]+")


@dataclass(frozen=True)
class Fingerprint:
    base: str
    """The arithmetic, the recipe and the original model. In release 0.1.0 this is the whole fingerprint."""
    digests: Mapping[str, str]
    """By the names in `PARTS`."""
    date: str | None = None
    """The date that the chat template is told, if it asks: YYYY-MM-DD or `TODAY`."""
    adapter: str | None = None
    """The version of the adapters' arithmetic, and the adapter's digest."""

    @classmethod
    def of(
        cls,
        base: str,
        served: Mapping[str, str],
        folder: ModelFolder,
        tokenizer: Tokenizer,
        options: EngineOptions,
    ) -> Self:
        """`served` has the format and the digest of each matrix and vector."""
        pooling = read_pooling(folder, options.max_model_len, options.task)
        defaults: dict[str, object]
        if pooling:
            templates = {"pair": pooling.pair_template} if pooling.pair_template else {}
            defaults = {"pooling": pooling.describe()}
        else:
            templates = _templates(folder, options)
            defaults = {"sampling": sampling_defaults(folder, options), "allow_empty": options.allow_empty}
        sources = "".join(templates.values())
        seen_tokens = {role: text for role, text in tokenizer.special_tokens.items() if role in sources}
        chat: dict[str, object] = {"templates": templates, "special_tokens": seen_tokens, "time": None}
        date = None
        if "strftime_now" in sources:
            pinned = options.pinned_date()
            chat["time"] = pinned.isoformat() if pinned else None
            date = pinned.date().isoformat() if pinned else TODAY
        descriptions = [
            served,
            {"tokenizer": tokenizer_digest(folder), "bos_id": tokenizer.bos_id},
            [] if pooling else sorted(tokenizer.end_ids),
            chat,
            defaults,
        ]
        return cls(base, dict(zip(PARTS, map(_digest, descriptions), strict=True)), date)

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _FORM.fullmatch(text)
        if not found or not found["digests"]:
            return cls(text, {})
        digests = dict(zip(PARTS, found["digests"].split("."), strict=False))
        return cls(found["base"], digests, found["date"], found["adapter"])

    def with_weights(self, base: str, served: Mapping[str, str]) -> Self:
        return replace(self, base=base, digests={**self.digests, PARTS[0]: _digest(served)})

    def with_adapter(self, digest: str) -> Self:
        return replace(self, adapter=f"lora{_LORA_VERSION}.{digest[:16]}")

    @property
    def may_be_widened(self) -> bool:
        """Whether its weights are as stored, apart from any that --widen-weights has widened."""
        return "-w.none-" in self.base

    def __str__(self) -> str:
        fields = [self.base, ".".join(self.digests.values()), self.adapter, self.date and f"date.{self.date}"]
        return "-".join(field for field in fields if field)


def differences(first: str, second: str) -> list[str]:
    """Names, for people, what differs between two fingerprints, as far as both name it."""
    one = Fingerprint.parse(first)
    other = Fingerprint.parse(second)
    parts = [part for part, digest in one.digests.items() if other.digests.get(part, digest) != digest]
    if one.adapter != other.adapter:
        parts.append("adapter")
    if one.base != other.base:
        return ["model or recipe", *(part for part in parts if part != "served weights")]
    return parts


def with_later_arithmetic(stored: str, current: str) -> str:
    """`stored`, with the GPU arithmetic of `current` if that has replaced its own."""
    old = _GPU_ARITHMETIC.match(stored)
    new = _GPU_ARITHMETIC.match(current)
    if old and new and int(old["version"]) < int(new["version"]):
        return new[0] + stored[old.end() :]
    return stored


def differing_files(
    fingerprint: str, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions
) -> list[str]:
    """The parts of a fingerprint, other than the weights, that this folder's small files do not give."""
    ours = Fingerprint.of(Fingerprint.parse(fingerprint).base, {}, folder, tokenizer, options)
    return [part for part in differences(str(ours), fingerprint) if part != "served weights"]


def check_same_files(
    fingerprint: str, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions
) -> None:
    """Raises unless a worker with this fingerprint has read the small files that this process has."""
    if parts := differing_files(fingerprint, folder, tokenizer, options):
        raise SetupError(
            f"a worker has found another {' and '.join(parts)}; give every machine the same files, and do "
            "not change them during start-up"
        )


def _templates(folder: ModelFolder, options: EngineOptions) -> dict[str, str]:
    """The source of each template that chats can use. Jinja drops one newline at the end."""
    if options.chat_template:
        return {"default": options.chat_template.removesuffix("\n")}
    sources = {}
    for name in ("default", "tool_use"):
        try:
            source = read_template(folder, name)
        except SetupError:
            sources[f"unreadable {name}"] = ""  # Only the chats that need it fail.
        else:
            if source is not None:
                sources[name] = source.removesuffix("\n")
    return sources


def _digest(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:8]
