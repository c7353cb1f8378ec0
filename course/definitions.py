"""The lines of a Python file, and the definition that each belongs to."""

import ast
import io
from functools import cache


def split_lines(text: str) -> list[str]:
    """Split where Python does. `str.splitlines` also splits at characters inside a literal."""
    return io.StringIO(text, newline="").readlines()


def definition_at(source: str, line: int) -> str:
    """Such as "Engine.step". It is empty outside any, and in a file that is not yet Python."""
    return ".".join(name for name, first, last in _spans(source) if first <= line <= last)


@cache  # a file is asked about once for each of its hunks
def _spans(source: str) -> list[tuple[str, int, int]]:
    try:
        nodes = ast.walk(ast.parse(source))  # outermost first
    except SyntaxError:
        return []
    return [
        (node.name, node.lineno, node.end_lineno or node.lineno)
        for node in nodes
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
    ]
