"""The slips that people make, each as a function from a piece of syntax to its wrong versions."""

import ast
from collections.abc import Iterator
from copy import copy
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)

COMPARISONS: dict[type[ast.cmpop], list[type[ast.cmpop]]] = {
    ast.Lt: [ast.LtE, ast.GtE],
    ast.LtE: [ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.LtE],
    ast.GtE: [ast.Gt, ast.Lt],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
}
OPERATORS: dict[type[ast.operator], type[ast.operator]] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
}
PAIRS = [
    ("min", "max"),
    ("amin", "amax"),
    ("argmin", "argmax"),
    ("minimum", "maximum"),
    ("any", "all"),
    ("floor", "ceil"),
    ("sum", "mean"),
    ("sqrt", "rsqrt"),
    ("startswith", "endswith"),
]
CONFUSED = dict(PAIRS) | {b: a for a, b in PAIRS} | {"popleft": "pop", "appendleft": "append"}
CONVERSIONS = {"int", "float", "str", "list", "tuple", "to", "tolist", "float32", "int32"}
AXES = ("dim", "axis")


def edited(node: Node, **fields: Any) -> Node:
    twin = copy(node)
    vars(twin).update(fields)
    return twin


def with_item(node: Node, field: str, index: int, *items: ast.AST) -> Node:
    """With one entry of a list replaced, or else removed."""
    old = getattr(node, field)
    return edited(node, **{field: [*old[:index], *items, *old[index + 1 :]]})


def integer(node: ast.AST | None) -> int | None:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
    return None


def number(value: int) -> ast.expr:
    return ast.parse(str(value), mode="eval").body


def off_by_one(node: ast.expr) -> Iterator[ast.expr]:
    for step, sign in (1, ast.Add()), (-1, ast.Sub()):
        value = integer(node)
        yield ast.BinOp(node, sign, number(1)) if value is None else number(value + step)


def bounds(node: ast.AST) -> Iterator[ast.AST]:
    """A range or a slice that starts late, or ends a place early or late."""
    match node:
        case ast.Call(func=ast.Name(id="range"), args=args):
            if len(args) == 1:
                yield edited(node, args=[number(1), *args])
            for index, bound in enumerate(args[:2]):
                yield from (with_item(node, "args", index, new) for new in off_by_one(bound))
        case ast.Slice(lower=lower, upper=upper):
            for field, end in ("lower", lower), ("upper", upper):
                if end is not None:
                    yield from (edited(node, **{field: new}) for new in [*off_by_one(end), None])
            if lower is None:
                yield edited(node, lower=number(1))
        case ast.For(iter=ast.Name() | ast.Attribute() as items):
            yield edited(node, iter=ast.parse(f"list({ast.unparse(items)})[1:]", mode="eval").body)


def indices(node: ast.AST) -> Iterator[ast.AST]:
    """A number that is off by one, or the first entry in place of each one."""
    if (value := integer(node)) is not None:
        yield from (number(value + 1), number(value - 1))
    match node:
        case ast.Subscript(slice=ast.Name()):
            yield edited(node, slice=number(0))
        case ast.Subscript(slice=ast.Tuple(elts=places) as index):
            for at in (at for at, place in enumerate(places) if isinstance(place, ast.Name)):
                yield edited(node, slice=with_item(index, "elts", at, number(0)))
        case ast.Call(func=ast.Attribute(attr="pop"), args=[]):
            yield edited(node, args=[number(0)])


def comparisons(node: ast.AST) -> Iterator[ast.AST]:
    """A boundary on the wrong side, a test turned round, or a condition forgotten."""
    match node:
        case ast.Compare(ops=ops):
            for index, op in enumerate(ops):
                yield from (with_item(node, "ops", index, new()) for new in COMPARISONS[type(op)])
        case ast.BoolOp(op=op, values=values):
            yield edited(node, op=ast.Or() if isinstance(op, ast.And) else ast.And())
            yield from (with_item(node, "values", index) for index in range(len(values)))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield operand
        case ast.If():
            yield edited(node, test=ast.Constant(True))
        case ast.IfExp(body=body, orelse=orelse):
            yield from (body, orelse)
        case ast.comprehension(ifs=[_, *_]):
            yield edited(node, ifs=[])
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)


def arithmetic(node: ast.AST) -> Iterator[ast.AST]:
    """The wrong operator, or a term that is missing."""
    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in OPERATORS:
        yield edited(node, op=OPERATORS[type(node.op)]())
    match node:
        case ast.BinOp(left=left, right=right):
            yield from (side for side in (left, right) if integer(side) is None)
        case ast.AugAssign(target=target, value=value):
            yield ast.Assign([target], value, lineno=0)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            yield operand


def dropped(node: ast.AST) -> Iterator[ast.AST]:
    """A statement that is missing, or a step of a calculation."""
    if isinstance(node, ast.stmt):
        yield ast.Pass()
    match node:
        case ast.Break():
            yield ast.Continue()
        case ast.Continue():
            yield ast.Break()
        case ast.Call(func=ast.Name(id=name), args=[value], keywords=[]):
            if name not in {*CONVERSIONS, "len", "range", "any", "all"}:
                yield value
        case ast.Call(func=ast.Attribute(attr=name, value=value)) if name not in CONVERSIONS:
            if ast.unparse(value) not in {"self", "torch", "tl", "np", "math"}:
                yield value


def axes(node: ast.AST) -> Iterator[ast.AST]:
    """A reduction over the wrong axis, or over all of them."""
    if isinstance(node, ast.Call):
        for index, keyword in enumerate(node.keywords):
            if keyword.arg in AXES and (axis := integer(keyword.value)) is not None:
                other = edited(keyword, value=number(0 if axis else 1))
                yield with_item(node, "keywords", index, other)
                if ast.unparse(node.func).endswith(("sum", "mean", "max", "min", "any")):
                    yield edited(node, keywords=[])


def falsy_zero(node: ast.AST) -> Iterator[ast.AST]:
    """0, or something empty, taken for nothing at all."""
    match node:
        case ast.Compare(left=left, ops=[op], comparators=[ast.Constant(value=None)]):
            yield ast.UnaryOp(ast.Not(), left) if isinstance(op, ast.Is) else left


def confusions(node: ast.AST) -> Iterator[ast.AST]:
    """One thing taken for its neighbour."""
    match node:
        case ast.Call(func=ast.Name(id=name)) if name in CONFUSED:
            yield edited(node, func=ast.Name(CONFUSED[name]))
        case ast.Attribute(attr=name) if name in CONFUSED:
            yield edited(node, attr=CONFUSED[name])
        case ast.keyword(arg="min" | "max" as name):
            yield edited(node, arg=CONFUSED[name])
        case ast.Tuple(elts=[a, b, *rest]) | ast.List(elts=[a, b, *rest]):
            yield edited(node, elts=[b, a, *rest])
        case ast.BinOp(left=left, op=ast.Sub() | ast.Div() | ast.FloorDiv(), right=right):
            yield edited(node, left=right, right=left)
        case ast.Call(func=ast.Attribute(attr="where"), args=[test, a, b]):
            yield edited(node, args=[test, b, a])


SLIPS = [bounds, indices, comparisons, arithmetic, dropped, axes, falsy_zero, confusions]
