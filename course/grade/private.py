"""An instructor's own tests, which students never see.

`test_NAME.py` belongs to the exercise or hunt NAME. Any other `test_*.py` is for the answers
together, and the remaining files are helpers.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from .. import CourseError
from ..homework.tasks import Task
from ..phases import read_files
from .explain import PRIVATE
from .releases import Assignment, name_of
from .runner import Runner

CPU_SECONDS = 30  # for each file


@dataclass(frozen=True)
class Private:
    files: dict[str, bytes] = field(default_factory=dict)  # by their path in the work folder
    owners: dict[str, str | None] = field(default_factory=dict)  # test file -> its task, if any

    def tests_of(self, name: str | None) -> list[str]:
        return [test for test, owner in self.owners.items() if owner == name]

    def added_to(self, task: Task) -> Task:
        tests = self.tests_of(task.name)
        cpu_seconds = task.cpu_seconds + CPU_SECONDS * len(tests)
        return replace(task, tests=task.tests + tests, cpu_seconds=cpu_seconds)


@cache  # once for each release in a class
def checked_private(folder: Path, assignment: Assignment, runner: Runner) -> Private:
    private = _read(folder, assignment)
    _check_on_reference(private, assignment, runner)
    return private


def _read(folder: Path, assignment: Assignment) -> Private:
    if not folder.is_dir():
        raise CourseError(f"--private needs a folder of tests, and {folder} is not one")
    files = read_files(folder)
    names = {f"test_{name}.py": name for name in assignment.names}
    tests = [path for path in map(PurePosixPath, files) if path.match("test_*.py")]
    if not tests:
        raise CourseError(f"{folder} holds no tests: their files must be named test_*.py")
    # A helper can be imported both as `.helper` and as `helper`.
    settings = assignment.checks["pytest.ini"].replace(
        b"path = .", f"path = . tests/{PRIVATE}".encode()
    )
    placed = {
        f"tests/{PRIVATE}{name}": text for name, text in ({"__init__.py": b""} | files).items()
    }
    owners = {f"{PRIVATE}{path}": names.get(path.name) for path in tests}
    return Private(placed | {"pytest.ini": settings}, owners)


def _check_on_reference(private: Private, assignment: Assignment, runner: Runner) -> None:
    """A test that the reference fails would cost a whole class its points."""
    engine = {f"stepllm/{name}": text for name, text in assignment.reference.items()}
    files, runner = engine | assignment.checks | private.files, replace(runner, show_private=True)
    runs = dict.fromkeys(private.tests_of(None), False)
    for task in assignment.tasks:
        runs |= dict.fromkeys(private.tests_of(task.name), task.interpreted)
    if not runs:
        raise CourseError(f"no private test is for this assignment: {', '.join(private.owners)}")
    for test, interpreted in runs.items():
        if interpreted and not find_spec("triton"):
            continue
        if failure := runner.run(files, [test], CPU_SECONDS, interpreted=interpreted):
            raise CourseError(
                f"the private {test.removeprefix(PRIVATE)} must hold tests that pass on the "
                f"reference in {name_of(assignment.release)}, so none of its folders can be "
                f"graded. {failure}"
            )
