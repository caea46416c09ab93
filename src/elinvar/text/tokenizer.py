"""A model's tokenizer, with the exact bytes that each token stands for."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec
import tokenizers
from tokenizers import decoders, normalizers

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.tokenizer_files import named_tokens, tokenizer_json
from elinvar.errors import SetupError
from elinvar.text.slices import SLICE_CHARS, Slicer, Span

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: printable ones as themselves, the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


def _rename(content: dict[str, Any], names: dict[str, str]) -> None:
    """Renames added tokens in a tokenizer's JSON, keeping every id."""
    for entry in content["added_tokens"]:
        entry["content"] = names.get(entry["content"], entry["content"])
    model = content["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    for old in names.keys() & model["vocab"].keys():
        model["vocab"][names[old]] = model["vocab"].pop(old)
    model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    model["merges"] = [
        pair
        for pair in model.get("merges", ())
        if pair[0] not in names and pair[1] not in names and pair[0] + pair[1] not in names
    ]


class Tokenizer:
    def __init__(self, folder: ModelFolder) -> None:
        path = folder.file("tokenizer.json")
        text = tokenizer_json(folder)
        try:
            self.inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"{path} is not a valid tokenizer ({error}); download it again") from error
        self.inner.no_truncation()
        self.inner.no_padding()

        self.special_tokens = named_tokens(folder)
        """Texts by role, such as "bos_token"."""
        named = {role: self.inner.token_to_id(text) for role, text in self.special_tokens.items()}
        added = self.inner.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # llguidance counts an added token in angle brackets as special, whatever its flag says.
        self._controls = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or re.fullmatch("<.*>", entry.content)
        }
        self.bos_id: int | None = named.get("bos_token")
        self.end_ids = frozenset(
            token for token in (*folder.end_ids(), named.get("eos_token")) if token is not None
        )

        self.byte_level = False
        self.strips_leading_space = False
        """A space at the very start of a text is the tokenizer's own, and not part of the text."""
        self._byte_fallback = False
        self._replacements: list[tuple[str, str]] = []
        self._word_pieces: decoders.WordPiece | None = None
        decoder = self.inner.decoder
        self._read_decoder(json.loads(decoder.__getstate__()) if decoder else {"type": None})
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True, stop_after: int | None = None) -> list[int]:
        """A text's ids. One that already starts with the BOS token does not get a second.

        A result with more than `stop_after` ids may be incomplete, and only shows that the text is too long.
        """
        ids: list[int] = []
        if len(text) <= SLICE_CHARS:
            # Unlike `encode`, the batch call releases the GIL.
            ids = self.inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        else:
            for part in self._slicer.slices(text, add_special_tokens, stop_after):
                ids += part.ids()
                if stop_after is not None and len(ids) > stop_after + 1:  # One may be a second BOS.
                    break
        return self.with_one_bos(ids) if add_special_tokens else ids

    def encode_short(self, texts: list[str]) -> list[list[int]]:
        """The ids of texts that together fit a slice, without special tokens."""
        return [encoding.ids for encoding in self.inner.encode_batch_fast(texts, add_special_tokens=False)]

    def lower_cased(self) -> Self:
        """A copy that turns texts into lower case first, all but their added tokens."""
        own = copy.copy(self)
        vars(own).pop("_slicer", None)
        own.inner = copy.deepcopy(self.inner)
        later_steps = [self.inner.normalizer] if self.inner.normalizer else []
        own.inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later_steps])
        return own

    def with_one_bos(self, ids: list[int]) -> list[int]:
        return ids[1:] if ids[:2] == [self.added_bos_id] * 2 else ids

    @cached_property
    def _slicer(self) -> Slicer:
        return Slicer(self.inner)

    @cached_property
    def added_bos_id(self) -> int | None:
        """The BOS token, if the tokenizer puts it before every text."""
        return self.bos_id if self.inner.encode("").ids[:1] == [self.bos_id] else None

    def encode_with_spans(self, text: str, add_special_tokens: bool) -> Iterator[Span]:
        """Each token, with where its characters start and stop."""
        for part in self._slicer.slices(text, add_special_tokens):
            yield from part.spans()

    def piece(self, token: int) -> str | None:
        """The vocabulary's own spelling, or None for an id that has no text."""
        piece: str | None = self.inner.id_to_token(token)
        return piece

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return int(max(self.inner.get_vocab().values(), default=-1)) + 1

    def control_id(self, text: str) -> int | None:
        """The token for a marker, if it is one that a grammar cannot spell as text."""
        return self._controls.get(text)

    def is_control(self, token: int) -> bool:
        return self._controls.get(self.piece(token) or "") == token

    def to_json(self, spare_end: bool) -> str:
        """The tokenizer's JSON, for llguidance.

        Control tokens get other names, since it would turn a grammar's text that spells one into that
        token, and then reject it. `spare_end` adds an end token, with the id `size`.
        """
        content = msgspec.json.decode(self.inner.to_str())
        _rename(content, {text: f"<\ue000{token}>" for text, token in self._controls.items()})
        if spare_end:
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            content["added_tokens"].append(
                {"id": self.size, "content": "<spare end>", "special": True, **flags}
            )
        return msgspec.json.encode(content).decode()

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._spell(self.piece(token) or "")
        return self._bytes[token]

    def has_text(self, ids: Sequence[int]) -> bool:
        """Whether any of the tokens is not special."""
        return any(token not in self.special_ids for token in ids)

    def _spell(self, piece: str) -> bytes:
        if self.byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._word_pieces and piece:
            # After another word, a piece gets its space, or loses its mark as a continuation.
            piece = self._word_pieces.decode(["a", piece])[1:]
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        return piece.encode()

    def _read_decoder(self, decoder: dict[str, Any]) -> None:
        """Learns from the decoder in tokenizer.json how pieces spell their bytes."""
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self._read_decoder(step)
            case {"type": "ByteLevel"}:
                self.byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                self._replacements.append((old, " "))
                self.strips_leading_space = scheme != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                self.strips_leading_space = bool(start)
            case {"type": "WordPiece", "prefix": prefix, "cleanup": cleanup}:
                self._word_pieces = decoders.WordPiece(prefix, cleanup)
                self.strips_leading_space = True
            case {"type": "Fuse"}:
                pass
            case _:
                raise SetupError(
                    f"tokenizer.json has the decoder {decoder['type']}; byte-level, SentencePiece and "
                    "WordPiece ones are supported"
                )
