"""A JSON Schema as a rule of a grammar, which allows a little less than the schema does.

Given the chance, a small model writes spaces, or makes up keys, until it runs out of tokens.
"""

import json
from collections.abc import Iterator
from typing import Any

from .constraint import check_size
from .keywords import Schema, drop_what_says_nothing, make_exact
from .unions import tell_branches_apart

STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
BY_NAME = "properties", "patternProperties", "$defs", "definitions"  # each holds several schemas


def json_rule(schema: Schema) -> str:
    """The rule's right-hand side, in Lark's notation."""
    text = json.dumps(schema, ensure_ascii=False)
    check_size("characters", len(text))
    schema = json.loads(text)  # a copy
    for part in parts_of(schema):
        drop_what_says_nothing(part)
    parts = list(parts_of(schema))
    tags = [(part, tell_branches_apart(part, schema)) for part in parts if "oneOf" in part]
    if not any(map(merges_objects, parts)):
        for part in filter(lists_its_keys, parts):
            part.setdefault("additionalProperties", False)
    for part, tag in tags:
        if tag is not None:
            part["required"] = [*part.get("required", []), tag]
    for part in parts:
        make_exact(part)
    style = dict(STYLE)
    if any(map(allows_new_keys, parts)):  # then "\u0061" would pass for one, though "a" is listed
        style["json_allowed_escapes"] = 'nrbtf\\"'
    return "%json " + json.dumps(
        schema | {"x-guidance": style}, ensure_ascii=False, allow_nan=False
    )


def parts_of(schema: Any) -> Iterator[Schema]:
    """The schema and those inside it, even under an unknown key, as a `$ref` may lead there."""
    if isinstance(schema, list):
        for inner in schema:
            yield from parts_of(inner)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in ("const", "enum"):
                named = key in BY_NAME and isinstance(value, dict)
                yield from parts_of(list(value.values()) if named else value)


def merges_objects(part: Schema) -> bool:
    """Then one part's list of keys is not the whole list."""
    adds_keys = part.keys() & {"$ref", "anyOf"} and part.keys() & {"properties", "required"}
    return bool(adds_keys or part.keys() & {"allOf", "oneOf"})


def allows_new_keys(part: Schema) -> bool:
    has_rules = "properties" in part or "patternProperties" in part
    return has_rules and part.get("additionalProperties") is not False


def lists_its_keys(part: Schema) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or "minProperties" in part:
        return False
    return all(isinstance(name, str) and name in listed for name in required)
