"""What embedding and reranking share: checking texts, tokenizing many at once, and the length limit."""

from collections.abc import Iterable, Iterator

from elinvar.errors import ContextLengthError, RequestError
from elinvar.frontend.fields import clients_name
from elinvar.frontend.input_limits import InputLimits
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.options import TextOptions
from elinvar.request.events import EngineInfo
from elinvar.request.pooling import Pooling, PoolingSettings
from elinvar.sampling import checks
from elinvar.text.slices import SLICE_CHARS
from elinvar.text.tokenizer import Tokenizer

# Bytes that a call holds until it is answered: a token is in the sandbox, in its message and in the server.
_TOKEN_COST = 12
_INPUT_COST = 64
_FLOAT_COST = 4


class BatchBuilder:
    """Holds one call's inputs to the model's length and to the server's limits, and packs them."""

    def __init__(
        self, info: EngineInfo, limits: InputLimits | None, options: TextOptions, pooling: Pooling
    ) -> None:
        assert info.pooling
        self.batch = PoolingBatch(pooling, pooling.dimensions or info.pooling.dimensions)
        self.limit = info.max_model_len
        """The most tokens in an input."""
        if options.max_tokens is not None:
            self.limit = checks.integer("max_tokens", options.max_tokens, 1, info.max_model_len)
        self._vocab_size = info.vocab_size
        self._limits = limits
        self._options = options
        self.prompt = _prompt(info.pooling, options)
        if self.prompt:
            self.check_text("prompt", self.prompt)

    @property
    def enough(self) -> int | None:
        """The number of tokens after which the rest of a text does not matter."""
        return None if self._options.truncate == "left" else self.limit

    def check_count(self, field: str, count: int) -> None:
        if not count:
            raise RequestError(field, "must not be empty")
        self._check_limit("max_texts", field, count)

    def check_text(self, field: str, text: object) -> str:
        checked = checks.text(field, text)
        self._check_limit("max_prompt_chars", field, len(checked))
        return checked

    def too_long(self, field: str, length: int, characters: int, beside: str = "") -> ContextLengthError:
        """`characters` are those that the tokens came from. Of very many, not all have been tokenized."""
        qualifier = "at least " if characters > SLICE_CHARS else ""
        problem = f"has {qualifier}{length} tokens{beside}, but the limit is {self.limit}"
        return ContextLengthError(field, f"{problem}; {self._options.truncation_hint}", length, self.limit)

    def no_room(self, field: str) -> RequestError:
        problem = f"cannot be truncated to {self.limit} tokens: the prompt and the special tokens fill them"
        return RequestError(field, problem)

    def add(self, field: str, ids: list[int], pair_start: int = 0, unpooled: int = 0) -> None:
        if len(ids) <= unpooled:
            raise RequestError(field, "must have at least one token")
        if max(ids) >= self._vocab_size:  # A tokenizer may have more tokens than its model.
            checks.token_ids(field, ids, self._vocab_size)
        if self._limits:
            self._limits.check("max_input_tokens", field, len(ids))
            self._limits.spend(_INPUT_COST + _TOKEN_COST * len(ids) + _FLOAT_COST * self.batch.width)
        self.batch.append(ids, pair_start, unpooled)

    def _check_limit(self, limit: str, field: str, size: int) -> None:
        if self._limits:
            self._limits.check(limit, field, size)


def _prompt(settings: PoolingSettings, options: TextOptions) -> str:
    if options.prompt is not None:
        if options.prompt_name is not None:
            raise RequestError("prompt", f"cannot be combined with {clients_name('prompt_name')}")
        return "" if options.prompt == "" else checks.text("prompt", options.prompt)
    if options.prompt_name is None:
        return settings.prompts.get(settings.default_prompt or "", "")
    name = checks.text("prompt_name", options.prompt_name)
    # sentence-transformers gives every embedder these two, empty unless its files say otherwise.
    prompts = ({"query": "", "document": ""} if settings.task == "embed" else {}) | settings.prompts
    if name not in prompts:
        known = ", ".join(map(repr, prompts)) or "none"
        raise RequestError("prompt_name", f"{name[:40]!r} is not one of the model's prompts; it has {known}")
    return prompts[name]


def item_field(field: str, index: int) -> str:
    return f"{clients_name(field)}[{index}]"


def encode_each(tokenizer: Tokenizer, texts: Iterable[str], enough: int | None) -> Iterator[list[int]]:
    """Each text's ids, as `Tokenizer.encode` gives them without special tokens, but many in one call."""
    group: list[str] = []
    characters = 0
    for text in texts:
        if characters + len(text) > SLICE_CHARS:
            yield from tokenizer.encode_short(group)
            group = []
            characters = 0
        if len(text) > SLICE_CHARS:
            yield tokenizer.encode(text, add_special_tokens=False, stop_after=enough)
        else:
            group.append(text)
            characters += len(text)
    yield from tokenizer.encode_short(group)
