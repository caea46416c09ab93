"""Turns a reasoning effort into what a model obeys: its template's own setting, or else a budget."""

import re
from collections.abc import Sequence
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
"""Tokens of thinking, for an effort that is lower than any that the template knows."""


class Efforts:
    """The efforts that one template knows."""

    def __init__(self, template: str, known: Sequence[str] = ()) -> None:
        """Without `known`, they are those that its source names."""
        self._variable = "reasoning_strength" if "reasoning_strength" in template else "reasoning_effort"
        self._flags = [effort for effort in EFFORTS if re.search(rf"\b{effort}_effort\b", template)]
        """Nemotron has a variable for an effort, such as `low_effort`."""
        self._known = list(known)
        if not known and self._variable in template:
            named = [effort for effort in EFFORTS if re.search(f"[\"']{effort}[\"']", template)]
            # One that names only its default passes on any.
            self._known = named if len(named) > 1 else list(EFFORTS[1:])

    def variables(self, effort: str) -> dict[str, Any]:
        """The template's variables. An effort that it lacks becomes the next higher one, or its highest."""
        variables: dict[str, Any] = {self._variable: effort, "enable_thinking": effort != "none"}
        if effort not in EFFORTS:
            return variables
        if self._known:
            variables[self._variable] = next(iter(_from(effort, self._known)), self._known[-1])
        if effort != "none" and (flags := _from(effort, self._flags)):
            variables[f"{flags[0]}_effort"] = True
        return variables

    def budget(self, effort: str) -> int | None:
        if effort not in _BUDGETS:
            return None
        own = [known for known in self._known + self._flags if known != "none"]
        if own and EFFORTS.index(own[0]) <= EFFORTS.index(effort):
            return None
        return _BUDGETS[effort]


def _from(effort: str, efforts: Sequence[str]) -> list[str]:
    return [other for other in efforts if EFFORTS.index(other) >= EFFORTS.index(effort)]
