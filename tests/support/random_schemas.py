"""Seeded JSON schemas that mix every enforced keyword, over few names and values so that they collide."""

_KEYS = ["a", "b", "ab", "c1"]
_NUMBERS = [0, 1, -1, 2, 10, 0.5, -0.25, 1.5, 99.9, 1e-7, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 1e23]
_CONSTANTS = [*_NUMBERS, None, True, False, "", "a", "1", "null", "é\n", [], [1, "a"], {}, {"a": 2**53 + 1}]
_PATTERNS = ["^a", "b$", "^[a-c]+$", r"\d", r"^\D\W?$", "^(?!a).", r"^(?=.*1)\S+$", "^a|^$", r'^["\\\s]+$']
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (6, 7)]


def random_schema(rng):
    """An object with one required property, `v`."""
    schema = {"type": "object", "properties": {"v": _part(rng, 3)}, "required": ["v"]}
    schema["$defs"] = {"shared": _part(rng, 2, may_refer=False)}
    return schema | ({"$schema": rng.choice(_DRAFTS)} if rng.random() < 0.3 else {})


def _part(rng, depth, may_refer=True):
    def part():
        return _part(rng, depth - 1, may_refer) if rng.random() < 0.9 else rng.random() < 0.5

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    def bounds(*names):
        return {name: lambda: rng.choice(_NUMBERS) for name in names}

    def counts(*names):
        return {name: lambda: rng.randint(0, 3) for name in names}

    number = bounds("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    number["multipleOf"] = lambda: rng.choice([2, 3, 0.5, 0.01, 1.5])
    string = counts("minLength", "maxLength") | {"pattern": lambda: rng.choice(_PATTERNS)}
    by_type = {"integer": number, "number": number, "string": string}
    common = {"enum": lambda: rng.sample(_CONSTANTS, 8), "const": lambda: rng.choice(_CONSTANTS)}
    if depth:
        by_type["array"] = counts("minItems", "maxItems") | {"items": part, "prefixItems": parts}
        by_type["object"] = counts("minProperties", "maxProperties") | {
            "properties": lambda: {key: part() for key in rng.sample(_KEYS, 2)},
            "required": lambda: rng.sample(_KEYS, rng.randint(1, 2)),
            "additionalProperties": part,
            "patternProperties": lambda: {pattern: part() for pattern in rng.sample(_PATTERNS, 2)},
            "propertyNames": lambda: {"pattern": rng.choice(_PATTERNS)},
            "dependentRequired": lambda: {rng.choice(_KEYS): [rng.choice(_KEYS)]},
            "dependentSchemas": lambda: {rng.choice(_KEYS): part()},
        }
        common |= dict.fromkeys(["allOf", "anyOf", "oneOf"], parts)
        common |= dict.fromkeys(["not", "if", "then", "else"], part)
    if may_refer:
        common["$ref"] = lambda: rng.choice(["#", "#/$defs/shared"])
    kind = rng.choice([*_TYPES, "object", "object"])
    schema = {"type": rng.choice([kind, kind, [kind, "string"]])} if rng.random() < 0.7 else {}
    schema |= {name: make() for name, make in by_type.get(kind, {}).items() if rng.random() < 0.4}
    schema |= {name: make() for name, make in common.items() if rng.random() < 0.12}
    if "if" in schema:
        schema.setdefault("then", part())
    return schema
