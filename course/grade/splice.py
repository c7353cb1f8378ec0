"""The engine on which answers are scored: the student's, with the reference for the other tasks.

Definitions are matched by name. Whatever the student added or edited stays, and whatever they
deleted comes back, since the reference may need it.
"""

import ast
from collections.abc import Mapping, Sequence

from ..homework.source import Function, digest, members, name_of
from ..homework.tasks import Task
from .submission import Submission, is_stub
from .verbatim import parse


def unreadable(submission: Submission, reference: Mapping[str, bytes]) -> dict[str, str]:
    """What is wrong with each of the engine's files that is missing or is not Python."""
    problems = {}
    for file in (name for name in reference if name.endswith(".py")):
        try:
            compile(submission.engine[file], file, "exec", dont_inherit=True)
        except KeyError:
            problems[file] = f"stepllm/{file} is missing"
        except SyntaxError as error:
            line = f", line {error.lineno}" if error.lineno else ""
            problems[file] = f"stepllm/{file}{line}: syntax error: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            problems[file] = f"stepllm/{file} cannot be read as Python: {error}"
    return problems


def missing_answer(task: Task, submission: Submission, problems: Mapping[str, str]) -> str | None:
    for target in task.targets:
        file, _, name = target.partition("::")
        if file in problems:
            return problems[file]
        node = members(ast.parse(submission.engine[file]).body).get(name)
        if node is None:
            return f"stepllm/{file} has no function {name}"
        if isinstance(node, Function) and is_stub(node):  # `name = wrap(name)` is an answer too
            return f"not attempted: {name} only raises NotImplementedError"
    return None


def combine(
    others: Sequence[Task],
    submission: Submission,
    reference: Mapping[str, bytes],
    problems: Mapping[str, str],
) -> dict[str, bytes]:
    """The student's engine with the reference in place of the answers to these tasks."""
    filled = {target for other in others for target in other.targets}
    engine = submission.engine | dict(reference)
    for file, source in reference.items():
        if file.endswith(".py") and file not in problems and submission.engine[file] != source:
            theirs, ours = parse(submission.engine[file]), ast.parse(source)
            _merge(theirs.body, ours.body, f"{file}::", filled)
            _restore_imports(theirs, ours)
            # Equal code keeps the reference's bytes, and with them its compiled kernels.
            if digest(theirs) != digest(ours):
                engine[file] = ast.unparse(theirs).encode()
    return engine


def _merge(theirs: list[ast.stmt], ours: list[ast.stmt], prefix: str, filled: set[str]) -> None:
    """Complete the body of a module or a class, in place."""
    # Where a definition that they lack would go: after the one that it follows in the reference.
    place = next((i for i, node in enumerate(theirs) if name_of(node)), len(theirs))
    for node in ours:
        name = name_of(node)
        if name is None or node is not members(ours)[name]:  # or defined again further down
            continue
        found = [i for i, their in enumerate(theirs) if name_of(their) == name]
        if not found:
            theirs.insert(place, node)
            place += 1
            continue
        their, place = theirs[found[-1]], found[-1] + 1
        if prefix + name in filled:
            theirs[found[-1]] = node
        elif isinstance(their, ast.ClassDef) and isinstance(node, ast.ClassDef):
            _merge(their.body, node.body, f"{prefix}{name}.", filled)


def _restore_imports(theirs: ast.Module, ours: ast.Module) -> None:
    """Editors remove imports that only a missing function would have used."""
    imports = (ast.Import, ast.ImportFrom)
    present = {ast.unparse(node) for node in theirs.body if isinstance(node, imports)}
    missing = [n for n in ours.body if isinstance(n, imports) and ast.unparse(n) not in present]
    place = int(ast.get_docstring(theirs) is not None)
    place += sum(line.startswith("from __future__") for line in present)
    theirs.body[place:place] = missing
