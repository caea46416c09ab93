"""What the translators share: reading a foreign command line, and building ours."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from elinvar.errors import SetupError

_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}


@dataclass
class Translation:
    """An `elinvar serve` command line, built up as another server's flags are consumed."""

    given: dict[str, str]
    """The foreign flags that have yet to be used."""
    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, flag: str, value: object) -> None:
        """Adds one of our flags. A value of None or False leaves the flag out, and True gives it alone."""
        if value is not None and value is not False:
            self.arguments += [flag] if value is True else [flag, str(value)]

    def switch(self, name: str) -> bool:
        """Consumes a foreign boolean flag."""
        value = self.given.pop(name, "false")
        if value.lower() not in _BOOLEANS:
            raise SetupError(f"--{name} must be true or false, not {value!r}")
        return _BOOLEANS[value.lower()]

    def integer(self, name: str, default: int | None = None) -> int | None:
        """Consumes a foreign integer flag."""
        value = self.given.pop(name, None)
        if value is not None and not value.isdecimal():
            raise SetupError(f"--{name} must be a whole number, not {value!r}")
        return default if value is None else int(value)

    def refuse(self, name: str, cure: str) -> None:
        """Raises if a foreign flag is set that would change the answers."""
        if self.given.pop(name, "").lower() not in ("", "false"):
            raise SetupError(
                f"--{name} is not supported, and leaving it out would change the answers; {cure}"
            )

    def finish(self) -> "Translation":
        """Notes the foreign flags that nothing has consumed."""
        if self.given:
            self.notes.append(
                "These have no meaning here, and are ignored: " + " ".join(f"--{name}" for name in self.given)
            )
        return self


def read_flags(words: Sequence[str], switches: Collection[str] = ()) -> dict[str, str]:
    """Reads `--name value`, `--name=value`, a bare `--name`, and `--noname` for a known switch."""
    flags = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            raise SetupError(f"{word!r} is not a flag, nor the value of one")
        name, equals, value = word.lstrip("-").partition("=")
        if name.removeprefix("no") in switches and name not in switches:
            name = name.removeprefix("no")
            value = "false"
        elif not equals:
            takes_next = rest and (not rest[0].startswith("-") or rest[0][1:2].isdigit())
            value = rest.pop(0) if takes_next else "true"
        flags[name] = value
    return flags
