"""Mark one submission: each answer alone, and then all of them together."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..homework.tasks import Task
from .private import Private
from .releases import Assignment
from .report import Mark, Report
from .runner import Runner
from .splice import missing_answer, unreadable
from .submission import Submission
from .together import grade_together
from .trial import Trial


@contextmanager
def contained(report: Report, what: str) -> Iterator[None]:
    """Whatever goes wrong in the grader costs no more than the part that it was working on."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        report.complete = False
        report.notes.append(
            f"not graded: {what}. This is the grader's failure, not the student's "
            f"({type(error).__name__} in {place}: {str(error)[:300]})"
        )


def mark(
    report: Report, submission: Submission, assignment: Assignment, runner: Runner, private: Private
) -> None:
    problems = unreadable(submission, assignment.reference)
    report.notes += problems.values()
    tasks = [private.added_to(task) for task in assignment.tasks]
    checks = assignment.checks | private.files
    trial = Trial(submission, assignment.reference, problems, tasks, checks, runner)
    passed = []
    for task in tasks:
        what = f"{task.name}, whose {task.points} points are left out of the total"
        with contained(report, what):
            if _mark_alone(report, trial, task):
                passed.append(task)
    with contained(report, "the answers together"):
        grade_together(report, trial, passed, private.tests_of(None))


def _mark_alone(report: Report, trial: Trial, task: Task) -> bool:
    worth = task.points
    if missing := missing_answer(task, trial.submission, trial.problems):
        report.marks.append(Mark(task.name, 0, worth, missing))
        return False
    if task.interpreted and not find_spec("triton"):  # neither a pass nor a failure
        report.complete = False
        report.notes.append(
            f"not graded, and left out of the total: {task.name} ({worth} "
            "points) needs Triton. Grade on Linux, with requirements.txt installed"
        )
        return False
    failure = trial.run([task], task.tests, task.cpu_seconds, task.interpreted)
    output = str(failure or "all tests passed")
    report.marks.append(Mark(task.name, 0 if failure else worth, worth, output))
    return not failure
