"""`oneOf` means exactly one, which no grammar can say unless the branches cannot overlap."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .keywords import Schema


def tell_branches_apart(union: Schema, root: Schema) -> str | None:
    """Make it an `anyOf` if the branches are constants, or have a tag. Return the tag's key."""
    if "anyOf" in union or not isinstance(union["oneOf"], list):
        return None
    branches = [list(leaves(branch, root)) for branch in union["oneOf"]]
    flat = [leaf for branch in branches for leaf in branch]
    tag = None
    if not are_distinct(branches):
        is_object = flat and all(leaf.get("type") == "object" for leaf in flat)
        for tag in flat[0].get("properties", {}) if is_object else ():
            if are_distinct([tags_of(branch, tag, root) for branch in branches]):
                break
        else:
            return None
    union["anyOf"] = union.pop("oneOf")
    return tag


def leaves(schema: Any, root: Schema) -> Iterator[Schema]:
    """Whatever fits the schema fits one of these. They have no `$ref` and no branches."""
    stack, seen = [schema], set()
    while stack:
        part = stack.pop()
        if not isinstance(part, dict) or ("$id" in part and part is not root):
            yield {}
        elif id(part) not in seen:
            seen.add(id(part))
            if str(part.get("$ref")).startswith("#/"):
                stack.append(follow(part["$ref"], root))
            elif isinstance(branches := part.get("oneOf", part.get("anyOf")), list):
                stack += branches
            else:
                yield part


def follow(ref: str, part: Any) -> Any:
    for key in unquote(ref).split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        part = part.get(key) if isinstance(part, dict) else None
    return part


def tags_of(branch: list[Schema], key: str, root: Schema) -> list[Schema]:
    return [tag for leaf in branch for tag in leaves(leaf.get("properties", {}).get(key), root)]


def are_distinct(branches: list[list[Schema]]) -> bool:
    """Whether each lists its values, and no two list the same."""
    seen: set[Any] = set()
    for branch in branches:
        values = [[leaf["const"]] if "const" in leaf else leaf.get("enum", [{}]) for leaf in branch]
        own = [value for listed in values for value in listed]
        if any(isinstance(value, dict | list) or value in seen for value in own):
            return False
        seen.update(own)
    return True
