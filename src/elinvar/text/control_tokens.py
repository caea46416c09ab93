"""Tokenizes a chat's prompt, in which a client's text may spell control tokens and must stay text."""

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import tokenizers

from elinvar.text.slices import Slicer, Span
from elinvar.text.tokenizer import Tokenizer

_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Gemma has added tokens for HTML's tags, which are ordinary text to it.
_HTML_TAG = re.compile(r"</?(?!think>)[a-z]+[1-6]?>")


@dataclass(frozen=True)
class ChatText:
    """A rendered chat."""

    text: str
    literal_starts: frozenset[int] = frozenset()
    """Where a client's text spells a control token."""


class ControlTokens:
    """The tokens that give a chat its structure, and that only its template may write."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.inner.get_added_tokens_decoder()
        self.ids = {
            entry.content: token
            for token, entry in self._added.items()
            if entry.special or _is_markup(entry.content, template_source)
        }
        """By text."""
        self.pattern = re.compile(_longest_of(self.ids) if self.ids else "(?!)")
        # The unknown token stands for any letter that the vocabulary lacks.
        unknown = tokenizer.special_tokens.get("unk_token", "<unk>")
        self._structural_ids = frozenset(self.ids.values()) - {self.ids.get(unknown)}

    def written(self, chat: ChatText) -> Iterator[re.Match[str]]:
        """The control tokens that the template wrote."""
        matches = self.pattern.finditer(chat.text)
        return (match for match in matches if match.start() not in chat.literal_starts)

    def literal(self, text: str) -> ChatText:
        """A text that is all a client's."""
        return ChatText(text, frozenset(match.start() for match in self.pattern.finditer(text)))

    def has_structure(self, ids: Iterable[int]) -> bool:
        return not self._structural_ids.isdisjoint(ids)

    def encode(self, chat: ChatText, add_special_tokens: bool, stop_after: int | None = None) -> list[int]:
        """As `Tokenizer.encode`."""
        if not chat.literal_starts:
            ids = self._tokenizer.encode(chat.text, add_special_tokens, stop_after)
            expected = len(list(self.written(chat))) + len(self._tokenizer.encode("", add_special_tokens))
            # A normalizer can make a control token of letters that only look like it.
            if sum(token in self._structural_ids for token in ids) <= expected:
                return ids
        ids = []
        for token, _, _ in self.spans(chat, add_special_tokens, stop_after):
            ids.append(token)
            if stop_after is not None and len(ids) > stop_after + 1:
                break
        return self._tokenizer.with_one_bos(ids) if add_special_tokens else ids

    def spans(self, chat: ChatText, add_special_tokens: bool, enough: int | None = None) -> Iterator[Span]:
        """Each token, with where its characters start and stop."""
        twin = self._twin

        def alias(match: re.Match[str]) -> str:
            return match[0] if match.start() in chat.literal_starts else twin.aliases[match[0]]

        text = self.pattern.sub(alias, chat.text)
        shift = 0
        for part in twin.slicer.slices(text, add_special_tokens, enough):
            for token, start, stop in part.spans():
                name, original = twin.originals.get(token, ("", token))
                if start == stop == 0:  # The tokenizer has put it around the text.
                    yield token, start, stop
                elif name and name in text[start:stop]:
                    shortening = len(name) - len(self._added[original].content)
                    yield original, start - shift, stop - shift - shortening
                    shift += shortening
                elif token in self._structural_ids or token == self.ids.get(text[start:stop]):
                    yield from ((letter, start - shift, stop - shift) for letter in self._spelt_out(token))
                else:
                    yield token, start - shift, stop - shift

    def _spelt_out(self, token: int) -> Iterator[int]:
        """The letters of a control token that the vocabulary's own rules have made from text."""
        for letter in self._added[token].content:
            yield from (each.id for each in self._tokenizer.inner.model.tokenize(letter))

    @cached_property
    def _twin(self) -> "_Twin":
        return _Twin(self._tokenizer.inner, self.ids)


class _Twin:
    """A tokenizer that knows the control tokens only by secret aliases. It shares the first's vocabulary."""

    def __init__(self, first: tokenizers.Tokenizer, control_ids: dict[str, int]) -> None:
        secret = secrets.token_hex(12)
        self.aliases = {text: f"<{secret}:{token}>" for text, token in control_ids.items()}
        twin = tokenizers.Tokenizer(first.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(first, stage) is not None:
                setattr(twin, stage, getattr(first, stage))

        added = {token: self._renamed(entry) for token, entry in first.get_added_tokens_decoder().items()}
        twin.add_tokens([added[token] for token in sorted(added)])
        self.originals = {
            twin.token_to_id(entry.content): (entry.content, token) for token, entry in added.items()
        }
        """By the twin's id of each added token: its text here, and its id in the first."""
        self.slicer = Slicer(twin)

    def _renamed(self, entry: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if entry.content not in self.aliases:
            return entry
        alias = self.aliases[entry.content]
        return tokenizers.AddedToken(alias, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)


def _is_markup(text: str, template_source: str) -> bool:
    """Whether an added token is a control token, although it is not flagged as special."""
    if not _BRACKETED.fullmatch(text):
        return False
    return text in template_source or (text.startswith("<") and not _HTML_TAG.fullmatch(text))


def _longest_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. It is a trie, since a model may have thousands."""
    choices = [
        re.escape(first) + _longest_of(text[1:] for text in group) if first else ""
        for first, group in groupby(sorted(texts, reverse=True), lambda text: text[:1])
    ]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
