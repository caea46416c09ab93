"""A model's chat templates, compiled when they are first used."""

from typing import Any

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.errors import RequestError, SetupError
from elinvar.frontend.pooling.pair_template import PairTemplate
from elinvar.request.options import EngineOptions
from elinvar.text.chat.provenance import Provenance
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.chat.turns import Turns
from elinvar.text.control_tokens import ControlTokens
from elinvar.text.tokenizer import Tokenizer


class ChatTemplates:
    """A fault in --chat-template stops start-up. One in the model's own refuses only chats."""

    def __init__(self, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions) -> None:
        self._tokenizer = tokenizer
        self._date = options.pinned_date()
        self._compiled: dict[str, ChatTemplate] = {}
        self._turns: dict[ChatTemplate, Turns] = {}
        self._provenances: dict[ChatTemplate, Provenance] = {}
        self._pair_form: PairTemplate | ControlTokens | None = None
        self._sources: dict[str, str | SetupError] = {}
        """By name: each template's source, or why it cannot be read."""
        if options.chat_template:
            self._sources["default"] = options.chat_template
            self._compile("default")
            return
        for name in ("default", "tool_use"):
            try:
                if (source := read_template(folder, name)) is not None:
                    self._sources[name] = source
            except SetupError as error:
                self._sources[name] = error

    def __bool__(self) -> bool:
        return bool(self._sources.get("default"))

    @property
    def default_source(self) -> str | None:
        source = self._sources.get("default")
        return source if isinstance(source, str) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}, "_turns": {}, "_provenances": {}, "_pair_form": None}

    def choose(self, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                "messages",
                "need a chat template, and this model has none; send a plain prompt, or give --chat-template",
            )
        try:
            return self._compile(name)
        except SetupError as error:
            raise RequestError("messages", f"cannot be rendered: {error}") from error

    def turns(self, template: ChatTemplate) -> Turns:
        if template not in self._turns:
            self._turns[template] = Turns(template, self._tokenizer)
        return self._turns[template]

    def provenance(self, template: ChatTemplate) -> Provenance:
        if template not in self._provenances:
            self._provenances[template] = Provenance(ControlTokens(self._tokenizer, template.source))
        return self._provenances[template]

    def pair_form(self, source: str | None) -> PairTemplate | ControlTokens:
        """A reranker's template, or without one, the control tokens that give its pairs their structure."""
        if self._pair_form is None:
            tokenizer = self._tokenizer
            try:
                self._pair_form = PairTemplate(source, tokenizer) if source else ControlTokens(tokenizer, "")
            except SetupError as error:
                raise RequestError("documents", f"cannot be rendered: {error}") from error
        return self._pair_form

    def _compile(self, name: str) -> ChatTemplate:
        if name not in self._compiled:
            source = self._sources[name]
            if isinstance(source, SetupError):
                raise SetupError(str(source))
            self._compiled[name] = ChatTemplate(source, self._tokenizer.special_tokens, self._date)
        return self._compiled[name]
