"""The engine on which answers are scored: the student's, with the reference for the other tasks.

Definitions are matched by name. Whatever the student added or edited stays. Whatever they left as
it was handed out follows the reference, so an old folder still fits a later release's tests.
"""

import ast
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from .. import CourseError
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


def engine_for(
    task: Task,
    others: Sequence[Task],
    submission: Submission,
    reference: Mapping[str, bytes],
    problems: Mapping[str, str],
) -> dict[str, bytes]:
    """Raise `CourseError` if there is no answer to this task that could be run."""
    if missing := missing_answer(task, submission, problems):
        raise CourseError(missing)
    return combine([task], others, submission, reference, problems)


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
    answers: Sequence[Task],
    others: Sequence[Task],
    submission: Submission,
    reference: Mapping[str, bytes],
    problems: Mapping[str, str],
) -> dict[str, bytes]:
    """The student's engine with these answers in it, and the reference in place of the others."""
    graded = [target for task in answers for target in task.targets]
    filled = {target for other in others for target in other.targets}
    engine = submission.engine | dict(reference)
    for file, source in reference.items():
        if file.endswith(".py") and file not in problems and submission.engine[file] != source:
            theirs, ours = parse(submission.engine[file]), ast.parse(source)
            _merge(theirs.body, ours.body, f"{file}::", graded, filled, submission.handed_out)
            _restore_imports(theirs, ours, f"{file}::", submission.handed_out)
            # Equal code keeps the reference's bytes, and with them its compiled kernels.
            if digest(theirs) != digest(ours):
                engine[file] = ast.unparse(theirs).encode()
    return engine


def _merge(
    theirs: list[ast.stmt],
    ours: list[ast.stmt],
    prefix: str,
    graded: Sequence[str],
    filled: set[str],
    handed_out: Mapping[str, str],
) -> None:
    """Bring the body of a module or a class up to date, in place."""
    # Where a definition that they lack would go: after the one that it follows in the reference.
    place = next((i for i, node in enumerate(theirs) if name_of(node)), len(theirs))
    for node in ours:
        if (name := name_of(node)) is None:
            # What follows may need a statement with no one name, such as `a, b = ...` or a call.
            is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            if (is_call or isinstance(node, ast.Assign)) and digest(node) not in map(
                digest, theirs
            ):
                theirs.insert(place, node)
                place += 1
            continue
        if node is not members(ours)[name]:  # defined again further down
            continue
        key = prefix + name
        found = [i for i, their in enumerate(theirs) if name_of(their) == name]
        if not found:
            theirs.insert(place, node)
            place += 1
            continue
        their, place = theirs[found[-1]], found[-1] + 1
        is_graded = any(target == key or target.startswith(f"{key}.") for target in graded)
        if key in filled or (not is_graded and handed_out.get(key) == digest(their)):
            theirs[found[-1]] = node  # a class as a whole, with its decorators and bases
        elif isinstance(their, ast.ClassDef) and isinstance(node, ast.ClassDef):
            _merge(their.body, node.body, f"{key}.", graded, filled, handed_out)


def _restore_imports(
    theirs: ast.Module, ours: ast.Module, prefix: str, handed_out: Mapping[str, str]
) -> None:
    """Editors remove imports that only a missing function would have used.

    And a later release may keep a definition in another file. Then the old copy, and any import
    of it from a file that we handed out, must give way.
    """
    imports = (ast.Import, ast.ImportFrom)
    imported = {_bound(a) for node in ours.body if isinstance(node, imports) for a in node.names}
    present = {ast.unparse(node) for node in theirs.body if isinstance(node, imports)}
    missing = [n for n in ours.body if isinstance(n, imports) and ast.unparse(n) not in present]
    given = {PurePosixPath(key.partition("::")[0]).stem for key in handed_out}
    wanted = {ast.unparse(node) for node in ours.body}
    for node in list(theirs.body):
        if isinstance(node, ast.ImportFrom) and node.level and ast.unparse(node) not in wanted:
            if (node.module or "").rpartition(".")[2] in given:
                node.names = [alias for alias in node.names if _bound(alias) not in imported]
            if not node.names:
                theirs.body.remove(node)
        elif (name := name_of(node)) in imported and handed_out.get(f"{prefix}{name}") == digest(
            node
        ):
            theirs.body.remove(node)
    place = int(ast.get_docstring(theirs) is not None)
    place += sum(line.startswith("from __future__") for line in present)
    theirs.body[place:place] = missing


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name
