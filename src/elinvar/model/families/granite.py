"""The place of granite, which has no family yet."""

from elinvar.model.families.family import Family

FAMILIES: dict[str, Family] = {}
