"""Parse a student's file into a tree that `ast.unparse` can write out again.

It cannot do that for all valid Python. Python 3.11 refuses a no-break space in a string inside an
f-string, and every version refuses a sum of some hundred terms. Such an expression is kept as the
student typed it, in a node that is written out as it stands.
"""

import ast
from functools import lru_cache
from importlib.util import decode_source


def parse(source: bytes) -> ast.Module:
    if _is_writable(source):
        return ast.parse(source)
    text = decode_source(source)  # without a byte-order mark, which would shift the columns
    tree = ast.parse(text)
    _Verbatim(text).visit(tree)
    return tree


@lru_cache(maxsize=256)  # a file is parsed again for each exercise
def _is_writable(source: bytes) -> bool:
    return _survives(ast.parse(source))


def _survives(tree: ast.AST) -> bool:
    try:
        text = ast.unparse(tree)
        return ast.unparse(ast.parse(text)) == text
    except (SyntaxError, ValueError, RecursionError):
        return False


class _Verbatim(ast.NodeTransformer):
    def __init__(self, text: str) -> None:
        self.text = text

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Starred):
            return self.generic_visit(node)
        if _survives(ast.List([node])):  # in a list, a string is not taken for a docstring
            return node
        return ast.Name(f"({ast.get_source_segment(self.text, node)})")
