"""Every version of an exercise's reference that has one slip in it."""

import ast
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..homework.source import Function, find_function, replace_body
from ..homework.tasks import Task
from .slips import AXES, SLIPS, edited, integer, with_item

CONTEXT = 10  # words and signs on each side of the slip, in a mutant's name
NO_SLIP_HERE = {*AXES, "strict", "device"}  # `axes` sees to the first two


@dataclass(frozen=True)
class Mutant:
    name: str  # such as "grow: if extra {> => >=} len(self.pool.free):"
    target: str
    body: str

    def planted(self, engine: Mapping[str, bytes]) -> dict[str, bytes]:
        file = self.target.partition("::")[0]
        return {**engine, file: replace_body(engine[file], self.target, self.body)}


def mutants_of(task: Task, reference: Mapping[str, bytes]) -> list[Mutant]:
    mutants, seen = [], Counter[str]()
    for target in task.targets:
        function = find_function(reference[target.partition("::")[0]], target)
        right = ast.Module(function.body[1:] if ast.get_docstring(function) else function.body, [])
        bodies = dict.fromkeys(ast.unparse(v) for v in _versions(right) if _runs(v, function))
        for body in (body for body in bodies if body != ast.unparse(right)):
            name = f"{target.partition('::')[2]}: {_difference(ast.unparse(right), body)}"
            seen[name] += 1
            mutants.append(Mutant(name + f" #{seen[name]}" * (seen[name] > 1), target, body))
    return mutants


def _versions(node: ast.AST) -> Iterator[ast.AST]:
    """The tree with one slip in it, at its root or further down."""
    if _has_no_result(node):
        return
    for slip in SLIPS:
        yield from slip(node)
    if integer(node) is not None:  # -1 is one number, and not a sign and a number
        return
    if isinstance(node, ast.Expr):  # a bare value is only the dropped statement over again
        calls = (new for new in _versions(node.value) if isinstance(new, ast.Call))
        yield from (edited(node, value=call) for call in calls)
        return
    for field, child in ast.iter_fields(node):
        if isinstance(child, list):
            for index, item in enumerate(child):
                if isinstance(item, ast.AST):
                    yield from (with_item(node, field, index, new) for new in _versions(item))
        elif isinstance(child, ast.AST) and field not in ("annotation", "returns"):
            yield from (edited(node, **{field: new}) for new in _versions(child))


def _has_no_result(node: ast.AST) -> bool:
    """The wording of an error and a hint to the processor are no part of any specification."""
    match node:
        case ast.JoinedStr(values=parts):
            return any(isinstance(part, ast.Constant) and " " in str(part.value) for part in parts)
        case ast.keyword(arg=name):
            return name in NO_SLIP_HERE
        case ast.Expr(value=ast.Call(func=ast.Name(id="prefetch"))):
            return True
        case ast.For(body=body):
            return all(map(_has_no_result, body))
    return False


def _runs(version: ast.AST, function: Function) -> bool:
    """A version that reads a variable which it never sets would flatter any test."""
    names = [node for node in ast.walk(version) if isinstance(node, ast.Name)]
    lost = _variables(function) - _variables(version) - {a.arg for a in function.args.args}
    return not any(name.id in lost for name in names)


def _variables(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    updated = {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    names = [node for node in nodes if isinstance(node, ast.Name) and id(node) not in updated]
    stored = {name.id for name in names if isinstance(getattr(name, "ctx", None), ast.Store)}
    return stored | {node.name for node in nodes if isinstance(node, Function)}


def _difference(right: str, wrong: str) -> str:
    """The place where they differ, with a little of its line."""
    old, new = (re.findall(r"\s*(?:\w+|[<>=!*/+|&-]+|\S)", text) for text in (right, wrong))
    head = len(os.path.commonprefix([old, new]))
    tail = len(os.path.commonprefix([old[head:][::-1], new[head:][::-1]]))
    was, now = ("".join(words[head : len(words) - tail]) for words in (old, new))
    space = was[: len(was) - len(was.lstrip())] or now[: len(now) - len(now.lstrip())]
    before = ("".join(old[:head][-CONTEXT:]) + space).rpartition("\n")[2]
    after = "".join(old[len(old) - tail :][:CONTEXT]).partition("\n")[0]
    return " ".join(f"{before}{{{_short(was)} => {_short(now)}}}{after}".split())


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 60 else f"{text[:57]}..."
