"""Split a Python file into the definitions that a chapter can claim.

A definition is a function, a constant, a method, a class without its methods, or the header: the
docstring, imports, `__all__` and whatever else has no name. A comment belongs to the statement
below it. Every line has one owner, except the blank lines between definitions, which have none.
"""

import ast
import io
from collections.abc import Iterator
from dataclasses import dataclass

from . import CourseError

HEADER = ""


@dataclass(frozen=True)
class Definition:
    name: str  # "function", "CONSTANT", "Class", "Class.method" or HEADER
    ranges: tuple[range, ...]  # line numbers, from 1; a property with a setter has two ranges
    lines: tuple[str, ...]  # the text of those lines, with their endings

    @property
    def line_numbers(self) -> list[int]:
        return [number for span in self.ranges for number in span]


def split_lines(text: str) -> list[str]:
    """Split where Python does. `str.splitlines` also splits at characters inside a literal."""
    return io.StringIO(text, newline="").readlines()


def split_definitions(source: str, filename: str = "<source>") -> dict[str, Definition]:
    """The definitions of a file by name, in order of appearance."""
    try:
        module = ast.parse(source, filename)
    except SyntaxError as error:
        raise CourseError(f"{filename}:{error.lineno}: {error.msg}") from error
    lines = split_lines(source)

    ranges: dict[str, list[range]] = {}
    start = 1
    # The last entry gives the comments at the end of the file to the header.
    for name, end in [*_statement_ends(module, lines), (HEADER, len(lines))]:
        own = ranges.get(name, [])
        if own and own[-1].stop == start and any(map(str.strip, lines[start - 1 : end])):
            start = own.pop().start
        while start <= end and not lines[start - 1].strip():
            start += 1
        if start <= end:
            ranges.setdefault(name, []).append(range(start, end + 1))
            start = end + 1
    return {
        name: Definition(name, tuple(spans), tuple(lines[n - 1] for span in spans for n in span))
        for name, spans in ranges.items()
    }


def _statement_ends(module: ast.Module, lines: list[str]) -> Iterator[tuple[str, int]]:
    """Each statement's owner and last line, from the top of the file down."""
    for node in module.body:
        if not isinstance(node, ast.ClassDef):
            yield _name(node), node.end_lineno or node.lineno
            continue
        yield node.name, _class_line_end(node, lines)
        for member in node.body:
            is_method = isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            name = f"{node.name}.{_name(member)}" if is_method else node.name
            yield name, member.end_lineno or member.lineno


def _class_line_end(node: ast.ClassDef, lines: list[str]) -> int:
    """Where `class Name(...):` ends, which the syntax tree does not record."""
    first = node.body[0]
    end: int = min(part.lineno for part in [first, *getattr(first, "decorator_list", [])]) - 1
    while end > node.lineno and lines[end - 1].strip()[:1] in ("", "#"):
        end -= 1
    return max(end, node.lineno)


def _name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            first = target.elts[0] if isinstance(target, ast.Tuple) else target
            if isinstance(first, ast.Name) and first.id != "__all__":
                return first.id
    return HEADER
