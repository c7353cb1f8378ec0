"""Find a function in a file by name, and edit it as text, so that the rest stays byte for byte."""

import ast
import hashlib
import textwrap

from .. import CourseError
from ..definitions import split_lines

Function = ast.FunctionDef | ast.AsyncFunctionDef


def name_of(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def members(body: list[ast.stmt], prefix: str = "") -> dict[str, ast.stmt]:
    """Everything that has a name, with a class's members as "Class.name". The last one wins."""
    found = {}
    for node in body:
        if name := name_of(node):
            found[prefix + name] = node
            if isinstance(node, ast.ClassDef):
                found |= members(node.body, f"{prefix}{name}.")
    return found


def digest(node: ast.AST) -> str:
    """A fingerprint of the code, blind to comments, layout and line ends."""
    return hashlib.sha256(ast.unparse(node).encode(errors="replace")).hexdigest()[:12]


def find_function(source: bytes, target: str) -> Function:
    file, _, name = target.partition("::")
    node = members(ast.parse(source).body).get(name)
    if not isinstance(node, Function):
        raise CourseError(f"stepllm/{file} has no function {name}")
    return node


def replace_body(source: bytes, target: str, body: str) -> bytes:
    """Keep the function's decorators and signature, and nothing below them."""
    function, lines = find_function(source, target), split_lines(source.decode())
    first = function.body[0]
    start = min(part.lineno for part in [first, *getattr(first, "decorator_list", [])]) - 1
    while lines[start - 1].strip()[:1] in ("", "#"):
        start -= 1
    lines[start : function.end_lineno] = [textwrap.indent(body, " " * first.col_offset) + "\n"]
    return "".join(lines).encode()


def stub(source: bytes, target: str, spec: str, exercise: str) -> bytes:
    parts = [ast.get_docstring(find_function(source, target)), spec.strip()]
    docstring = "\n\n".join(filter(None, parts)).replace("\\", "\\\\").replace('"""', r"\"\"\"")
    body = f'"""{docstring}\n"""\nraise NotImplementedError("exercise {exercise}: see README.md")'
    return replace_body(source, target, body)


def replace_in(source: bytes, target: str, old: str, new: str) -> bytes:
    function, lines = find_function(source, target), split_lines(source.decode())
    span = slice(function.lineno - 1, function.end_lineno)
    text = "".join(lines[span])
    if text.count(old) != 1:
        raise CourseError(f"{target} must contain {old!r} once, but does {text.count(old)} times")
    lines[span] = [text.replace(old, new)]
    return "".join(lines).encode()
