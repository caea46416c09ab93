"""What the bodies of OpenAI's and Anthropic's requests have in common."""

from typing import ClassVar, TypeAlias

import pydantic

from elinvar.errors import RequestError
from elinvar.server.preparation.parsing import Body

Harmless: TypeAlias = dict[str, tuple[object, ...]]
"""By field: the values that change nothing."""


class ModelBody(Body):
    """A body that may name a model."""

    model_config = pydantic.ConfigDict(extra="allow")

    UNSUPPORTED: ClassVar[Harmless] = {}
    """Fields that would change the answer, each with its harmless values besides null."""

    model: str | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value not in (None, *self.UNSUPPORTED[name]):
                raise RequestError(name, "is not supported")
