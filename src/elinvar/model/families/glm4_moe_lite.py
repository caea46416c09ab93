"""The place of glm4_moe_lite, which has no family yet."""

from elinvar.model.families.family import Family

FAMILIES: dict[str, Family] = {}
