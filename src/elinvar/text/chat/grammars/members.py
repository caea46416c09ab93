"""The order and the count of an object's members, in any format."""

from collections.abc import Sequence
from itertools import product

from elinvar.text.chat.grammars.branch import Branch
from elinvar.text.chat.grammars.regular import counted
from elinvar.text.chat.grammars.values import Value
from elinvar.text.chat.lark import LarkWriter, one_of

MAX_CHOICES = 1000
"""Of one value: its shapes and their optional properties, which llguidance's parser has open at once."""
_MAX_COUNTED_RULES = 4 * MAX_CHOICES


def check_width(value: Value) -> None:
    widths = {
        shape: 1 + sum(not member.is_required for member in shape.members)
        for shape in value.shapes
        if shape.branch.kind in ("array", "object")
    }
    if sum(widths.values()) > MAX_CHOICES:
        widest = max(widths, key=widths.__getitem__).branch
        problem = f"gives one value more than {MAX_CHOICES} forms and optional properties"
        raise widest.error(problem, "properties")


def members_grammar(
    lark: LarkWriter,
    branch: Branch,
    listed: Sequence[tuple[str, bool]],
    others: Sequence[str],
    separator: str,
) -> str:
    """Those `listed` in order, each required or not, and then any of `others`."""
    most = branch.most if branch.most is None or others or branch.most < len(listed) else None
    last_count = max(branch.fewest, 1) if most is None else most
    if len(listed) * min(len(listed), last_count) > _MAX_COUNTED_RULES:
        raise branch.error("counts too many properties", "minProperties", "maxProperties")

    def by_count(start: int, stop: int) -> dict[int, str]:
        """The choices among some of `listed`. They are halved, since llguidance compiles by recursion."""
        if stop - start == 1:
            expression, is_required = listed[start]
            return {1: lark.rule(expression)} | ({} if is_required else {0: ""})
        middle = (start + stop) // 2
        choices: dict[int, list[str]] = {}
        for halves in product(by_count(start, middle).items(), by_count(middle, stop).items()):
            count = sum(count for count, _ in halves)
            if most is None or count <= most:
                written = f" {separator} ".join(name for _, name in halves if name)
                choices.setdefault(min(count, last_count), []).append(written)
        return {count: lark.rule(" | ".join(each)) if count else "" for count, each in choices.items()}

    other = lark.rule(" | ".join(others)) if others else None
    wholes = []
    for count, named in (by_count(0, len(listed)) if listed else {0: ""}).items():
        if branch.fewest <= count <= last_count:
            wholes.append(named or '""')
        # Keys without a name may repeat, so all of them count as one.
        if other and count + 1 >= branch.fewest and (most is None or count < most):
            more = repeated(f"{separator} {other}", 0, None if most is None else most - count - 1)
            wholes.append(f"{named} {separator if named else ''} {other} {more}")
    if not wholes:
        problem = "needs several keys that no schema names, which cannot be kept from repeating"
        raise branch.error(problem, "minProperties")
    return one_of(wholes)


def repeated(expression: str, fewest: int, most: int | None) -> str:
    return "" if most == 0 else f"({expression}){counted(fewest, most)}"
