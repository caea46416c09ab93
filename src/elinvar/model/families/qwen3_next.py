"""The place of qwen3_next, which has no family yet."""

from elinvar.model.families.family import Family

FAMILIES: dict[str, Family] = {}
