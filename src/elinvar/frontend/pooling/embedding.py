"""Texts, or token ids, as requests for their vectors."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeGuard

from elinvar.errors import RequestError
from elinvar.frontend.input_limits import InputLimits
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.options import EmbedOptions
from elinvar.frontend.pooling.texts import BatchBuilder, encode_each, item_field
from elinvar.request.events import EngineInfo
from elinvar.request.pooling import Pooling, PoolingSettings
from elinvar.sampling import checks
from elinvar.text.frames import Frame, truncated
from elinvar.text.tokenizer import Tokenizer


def as_inputs(field: str, given: object) -> tuple[list[Any], bool]:
    """The inputs in one text, one list of token ids, or a list of either; and whether it is just one."""
    if isinstance(given, str):
        return [given], True
    if not _is_list(given):
        raise RequestError(field, "must be a string, a list of token ids, or a list of either")
    inputs = list(given)
    if inputs and isinstance(inputs[0], Integral):
        return [inputs], True
    return inputs, False


def _is_list(given: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(given, Iterable) and not isinstance(given, bytes | Mapping)


class EmbeddingInputs:
    """Makes the requests of one call."""

    def __init__(
        self, tokenizer: Tokenizer, info: EngineInfo, limits: InputLimits | None, options: EmbedOptions
    ) -> None:
        assert info.pooling
        self._tokenizer = tokenizer
        self._vocab_size = info.vocab_size
        self._options = options
        self._builder = BatchBuilder(info, limits, options, _pooling(info.pooling, options))
        self._frame = Frame.of_text(tokenizer) if options.add_special_tokens else Frame()
        self._prompt_ids = tokenizer.encode(self._builder.prompt, False, stop_after=self._builder.limit)
        self._unpooled = 0
        if self._builder.prompt and not info.pooling.pools_prompt:
            self._unpooled = len(self._frame.before) + len(self._prompt_ids)

    def requests(self, given: object, field: str) -> PoolingBatch:
        builder = self._builder
        inputs, is_single = as_inputs(field, given)
        builder.check_count(field, len(inputs))
        names = [field] if is_single else [item_field(field, index) for index in range(len(inputs))]
        texts = (
            builder.prompt + builder.check_text(name, each)
            for name, each in zip(names, inputs, strict=True)
            if isinstance(each, str)
        )
        encoded = encode_each(self._tokenizer, texts, builder.enough)
        for name, each in zip(names, inputs, strict=True):
            if isinstance(each, str):
                self._add_text(name, next(encoded), len(builder.prompt) + len(each))
            else:
                self._add_ids(name, each)
        return builder.batch

    def _add_text(self, field: str, ids: list[int], characters: int) -> None:
        framed = [*self._frame.before, *ids, *self._frame.after]
        if len(framed) > self._builder.limit:
            head = len(self._frame.before) + _common_start(self._prompt_ids, ids)
            framed = self._truncated(field, framed, head, len(self._frame.after), characters)
        self._builder.add(field, framed, unpooled=self._unpooled)

    def _add_ids(self, field: str, given: object) -> None:
        if not _is_list(given):
            raise RequestError(field, f"must be a string or a list of token ids, not {given!r:.40}")
        if self._options.prompt or self._options.prompt_name:
            raise RequestError(field, "is token ids, which are taken as they are, so no prompt can be added")
        ids = checks.token_ids(field, given, self._vocab_size)
        if len(ids) > self._builder.limit:
            head = _common_start(self._frame.before, ids)
            tail = _common_start(self._frame.after[::-1], ids[::-1])
            ids = self._truncated(field, ids, head, tail, characters=0)
        self._builder.add(field, ids)

    def _truncated(self, field: str, ids: list[int], head: int, tail: int, characters: int) -> list[int]:
        """The first `head` and the last `tail` tokens stay."""
        if not (side := self._options.truncate):
            raise self._builder.too_long(field, len(ids), characters)
        room = self._builder.limit - head - tail
        if room < 1:
            raise self._builder.no_room(field)
        self._builder.batch.truncated += 1
        end = len(ids) - tail
        return ids[:head] + truncated(ids[head:end], room, side) + ids[end:]


def _pooling(settings: PoolingSettings, options: EmbedOptions) -> Pooling:
    dimensions = options.dimensions
    if dimensions is not None:
        dimensions = checks.integer("dimensions", dimensions, 1, settings.dimensions)
    normalize = settings.normalize if options.normalize is None else options.normalize
    return Pooling(
        dimensions=None if dimensions == settings.dimensions else dimensions,
        normalize=checks.flag("normalize", normalize),
    )


def _common_start(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (
        index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))
