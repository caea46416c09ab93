"""Which of the served models a request means."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from elinvar.frontend.inputs import TASK_KINDS
from elinvar.request.pooling import Task
from elinvar.server.errors import ApiError

Wanted: TypeAlias = Task | tuple[Task, ...] | None
"""What a route needs of its model: a task, one of several in order of preference, or nothing."""

# TGI's clients send these when they have been given no name.
_PLACEHOLDERS = ("tgi", "dummy")
# Agent frameworks send a hosted model's name by default.
_HOSTED_NAMES = re.compile(r"(gpt-[3-9]|claude-).*")
# Ollama's clients add this tag.
_LATEST = ":latest"
_MAX_SHOWN_CHARS = 200


class ModelNames:
    def __init__(self, tasks: Mapping[str, Task], accepts_any: bool) -> None:
        """`tasks` has the served names in order. With `accepts_any`, any other counts as a hosted model's."""
        self._tasks = tasks
        self._accepts_any = accepts_any

    def find(self, name: str | None, wanted: Wanted = None, default: str | None = None) -> str:
        """The served name that a client's stands for, if that model is of the wanted kind.

        No name means `default`, or else the first such model. A hosted model's means the only one.
        """
        tasks = _as_tasks(wanted)
        if name and (matches := self.matching(name)):
            fitting = self._of_best_task(matches, tasks) if len(matches) > 1 else matches
            if len(fitting) > 1 or (len(matches) > 1 and not wanted):
                raise _not_found(name, f"may be {_listed(matches, 'or')}; give the whole name")
            return self._checked((fitting or matches)[0], tasks)

        candidates = [default] if default else self._of_best_task(self._tasks, tasks)
        if name and name not in _PLACEHOLDERS:
            is_stand_in = self._accepts_any or _HOSTED_NAMES.fullmatch(name)
            if not is_stand_in or len(candidates) > 1:
                verb = "is" if len(self._tasks) == 1 else "are"
                raise _not_found(name, f"is not served here; {_listed(self._tasks, 'and')} {verb}")
        return self._checked((candidates or list(self._tasks))[0], tasks)

    def matching(self, name: str) -> list[str]:
        """The model that has this whole name, or else those that have it without their owner or folder."""
        name = untagged(name)
        whole = [each for each in self._tasks if untagged(each) == name]
        return whole or [each for each in self._tasks if short_name(each) == name]

    def _of_best_task(self, names: Iterable[str], tasks: tuple[Task, ...]) -> list[str]:
        """Those that have the first of the tasks that any of them has."""
        for task in tasks:
            if found := [name for name in names if self._tasks[name] == task]:
                return found
        return []

    def _checked(self, name: str, tasks: tuple[Task, ...]) -> str:
        if self._tasks[name] in tasks:
            return name
        others = self._of_best_task(self._tasks, tasks)
        cure = f"use {others[0]!r}" if others else "none is served here, so add one to `elinvar serve`"
        needed = " or ".join(TASK_KINDS[task] for task in tasks)
        kind = TASK_KINDS[self._tasks[name]]
        raise ApiError(400, f"model {name!r} is {kind}, and this request needs {needed}; {cure}", "model")


def untagged(name: str) -> str:
    return name.removesuffix(_LATEST)


def short_name(name: str) -> str:
    return untagged(name).rstrip("/").rpartition("/")[2]


def _as_tasks(wanted: Wanted) -> tuple[Task, ...]:
    if wanted is None:
        return tuple(TASK_KINDS)
    return wanted if isinstance(wanted, tuple) else (wanted,)


def _not_found(name: str, problem: str) -> ApiError:
    return ApiError(404, f"model {name[:_MAX_SHOWN_CHARS]!r} {problem}", "model")


def _listed(names: Iterable[str], conjunction: str) -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
