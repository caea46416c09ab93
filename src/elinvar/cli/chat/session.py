"""A conversation in the terminal, and its commands."""

import json
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import msgspec

from elinvar.checkpoint.folder import decode_text
from elinvar.cli.flags import Sampling
from elinvar.cli.terminal import note
from elinvar.errors import ElinvarError
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams

Message: TypeAlias = dict[str, str]

HELP = '''\
/clear            Start again, with the same system message
/system [TEXT]    Show the system message, or replace it; /system "" removes it
/set [NAME VALUE] Show the settings, or change one, as in /set temperature 0.2; none unsets it
/retry            Answer the last message again
/undo             Forget the last message and its answer
/history          Show the conversation
/save FILE        Write the conversation to a new file, as JSON
/load FILE        Go on with a saved conversation
/exit             Leave, as Ctrl-D does
Put """ before and after a message of several lines. Begin with // to send a line that begins with /.'''
_COMMAND = re.compile(r"/([a-z_?]+)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_ALIASES = {
    **dict.fromkeys(["?", "h", "commands"], "help"),
    **dict.fromkeys(["quit", "q", "bye"], "exit"),
    **dict.fromkeys(["reset", "new"], "clear"),
    **dict.fromkeys(["regen", "regenerate"], "retry"),
    **dict.fromkeys(["show", "settings", "model", "info"], "set"),
}
# Qwen3 and SmolLM3 read these in a message.
_FOR_THE_MODEL = ("think", "no_think")


class Model(Protocol):
    name: str

    def answer(self, messages: list[Message], settings: dict[str, Any], pieces: list[str]) -> str:
        """Prints an answer, adds its text to `pieces` as it comes, and returns a line on how it ended."""


class _Saved(msgspec.Struct):
    messages: list[Message]


class Session:
    def __init__(self, model: Model, settings: dict[str, Any], system: str | None) -> None:
        self.has_ended = False
        self.has_failed = False
        self._model = model
        self._settings = settings
        self._system = system
        self._turns: list[Message] = []
        self._unanswered: str | None = None
        """The last message, if it got no answer and so is not among the turns."""
        self._commands: dict[str, Callable[[], None]] = {
            "help": lambda: note(HELP),
            "exit": self._exit,
            "clear": self._clear,
            "retry": self._retry,
            "undo": self._undo,
            "history": self._show_history,
        }
        self._commands_with_text: dict[str, Callable[[str], None]] = {
            "system": self._set_system,
            "set": self._set,
            "save": self._save,
            "load": self._load,
        }

    def describe(self) -> str:
        shown = ", ".join(f"{name} {value}" for name, value in self._settings.items())
        return f"{self._model.name} with {shown or 'its own settings'}"

    def take(self, typed: str) -> None:
        """Obeys a command, or answers a message. A failure is shown, and the chat goes on."""
        command = _COMMAND.fullmatch(typed)
        try:
            if command and command[1] not in _FOR_THE_MODEL:
                self._obey(command[1].lower(), command[2] or "")
            elif typed:
                self._ask(typed[1:] if re.match(r"//[a-z?]", typed, re.IGNORECASE) else typed, self._turns)
        except KeyboardInterrupt:
            note("[stopped]")
        except ElinvarError as error:
            self.has_failed = True
            is_full = "context" in str(error)  # Every server has this word in it.
            note(f"[{error}; /undo and /clear make room]" if is_full else f"[{error}]")

    def _obey(self, typed_name: str, text: str) -> None:
        name = _ALIASES.get(typed_name, typed_name)
        takes_text = typed_name in self._commands_with_text
        if name not in self._commands | self._commands_with_text:
            raise ElinvarError(
                f"/{typed_name} is not a command; /help lists them, and //{typed_name} sends it"
            )
        if text and not takes_text and name != "help":
            raise ElinvarError(f"/{typed_name} takes nothing after it")
        if name in self._commands:
            self._commands[name]()
        else:
            self._commands_with_text[name](text)

    def _ask(self, text: str, turns: list[Message]) -> None:
        """Answers a message that follows `turns`. An answer that is stopped counts as far as it got."""
        asked = [*turns, {"role": "user", "content": checks.text("the message", text)}]
        pieces: list[str] = []
        try:
            note(self._model.answer(self._with_system(asked), self._settings, pieces))
        finally:
            if pieces:
                self._turns = [*asked, _assistant_message("".join(pieces))]
                self._unanswered = None
            elif turns is self._turns:
                self._unanswered = text

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self._system}, *turns] if self._system else turns

    def _exit(self) -> None:
        self.has_ended = True

    def _clear(self) -> None:
        self._turns = []
        self._unanswered = None
        note("[cleared]")

    def _retry(self) -> None:
        if self._unanswered:
            self._ask(self._unanswered, self._turns)
        else:
            last = self._last_question()
            self._ask(self._turns[last]["content"], self._turns[:last])

    def _undo(self) -> None:
        self._turns = self._turns[: self._last_question()]
        self._unanswered = None
        note(f"[{len(self._turns)} messages are left]")

    def _last_question(self) -> int:
        positions = [index for index, message in enumerate(self._turns) if message["role"] == "user"]
        if not positions:
            raise ElinvarError("there is no message yet")
        return positions[-1]

    def _show_history(self) -> None:
        lines = [f"{message['role']}: {message['content']}" for message in self._with_system(self._turns)]
        note("\n".join(lines) or "[there is no message yet]")

    def _set_system(self, text: str) -> None:
        if text:
            self._system = None if text == '""' else checks.text("the system message", text)
        note(f"[system: {self._system}]" if self._system else "[there is no system message]")

    def _set(self, text: str) -> None:
        if text:
            # Ollama's users write /set parameter NAME VALUE, and /set system TEXT.
            name, value = re.split(r"\s*[=\s]\s*|$", text.removeprefix("parameter "), maxsplit=1)
            if name == "system":
                self._set_system(value)
                return
            self._settings = _changed(self._settings, name.lstrip("-").replace("-", "_"), value)
        note(f"[{self.describe()}]")

    def _save(self, text: str) -> None:
        path = _path(text, "save")
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump({"messages": self._with_system(self._turns)}, file, ensure_ascii=False, indent=2)
        except (OSError, ValueError) as error:
            raise ElinvarError(f"cannot save: {error}") from None
        note(f"[saved in {path}]")

    def _load(self, text: str) -> None:
        path = _path(text, "load")
        try:
            saved = msgspec.json.decode(decode_text(path, path.read_bytes()), type=_Saved | list[Message])
        except (OSError, ValueError, RecursionError) as error:
            raise ElinvarError(f"cannot load {path}: {error}") from None
        turns = saved.messages if isinstance(saved, _Saved) else saved
        if not all(message.keys() >= {"role", "content"} for message in turns):
            raise ElinvarError(f"cannot load {path}: each message needs a role and a content")
        self._system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else None
        self._turns = turns
        self._unanswered = None
        note(f"[{len(turns)} messages are loaded]")


def _changed(settings: dict[str, Any], name: str, text: str) -> dict[str, Any]:
    """Checked settings, in which one has a new value."""
    names = [field.name for field in fields(Sampling)]
    if name not in names or not text:
        raise ElinvarError(f"/set takes a name and a value. The names are {', '.join(names)}")
    others = {other: value for other, value in settings.items() if other != name}
    if text.lower() == "none":
        return others
    value: Any
    try:
        value = text if name in ("json_schema", "regex") else json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if name == "logit_bias" and not isinstance(value, dict):
        raise ElinvarError('logit_bias must be written as {"198": -100}')
    changed = others | Sampling(**{name: value}).given()
    SamplingParams(**changed)
    return changed


def _path(text: str, command: str) -> Path:
    if not text:
        raise ElinvarError(f"/{command} needs the name of a file")
    return Path(text.strip("'\"")).expanduser()


def _assistant_message(text: str) -> Message:
    """Its thinking is set apart, since markers that come back within a message are only text."""
    if thinking := re.match(r"\s*<think>(.*?)</think>\s*", text, re.DOTALL):
        return {
            "role": "assistant",
            "reasoning_content": thinking[1].strip(),
            "content": text[thinking.end() :],
        }
    return {"role": "assistant", "content": text}
