"""The place of gemma4, which has no family yet."""

from elinvar.model.families.family import Family

FAMILIES: dict[str, Family] = {}
