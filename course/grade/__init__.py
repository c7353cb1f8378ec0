"""`python -m course grade`: score students' folders with the course's own tests."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from .. import CourseError
from ..homework.starter import checks, fingerprints, interface, read_sources, unsolved
from ..homework.tasks import points_for, read_tasks
from ..phases import Phase, find_phase
from .report import Mark, Report, as_text, write_csv, write_json
from .runner import Runner
from .splice import engine_for, unreadable
from .submission import Submission, read_submission
from .upgrade import upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("submissions", nargs="+", type=Path, metavar="DIR", help="a student's folder or zip")
    add("--json", type=Path, metavar="FILE", help="write Gradescope's results.json")
    add("--csv", type=Path, metavar="FILE", help="a row each (a class's default: beside --json)")
    add("--seed", type=int, default=0, help="vary the tests' inputs")
    add("--phase", help="accept only this phase's exercises")
    add("--bug", metavar="NAME", help="with --phase: accept only this bug hunt")
    add("--memory", type=int, default=4096, metavar="MIB", help="limit (default: %(default)s)")
    add("--time-scale", type=float, default=1, metavar="X", help="multiply the time limits")


def run(args: argparse.Namespace) -> int:
    """The status is 0 whatever the scores, and 1 if a submission could not be graded in full."""
    if not (args.memory > 0 and args.time_scale > 0 and 0 <= args.seed < 2**32):
        raise CourseError("--memory and --time-scale must be positive, --seed from 0 to 2**32 - 1")
    if args.bug and args.phase is None:
        raise CourseError("--bug needs --phase")
    expected = None
    if args.phase is not None:
        read_tasks(find_phase(args.phase), args.bug)  # refuses an unknown hunt before any work
        expected = assignment(find_phase(args.phase), args.bug)
    if args.json and not args.csv and len(args.submissions) > 1:
        args.csv = args.json.with_suffix(".csv")
    for path in filter(None, [args.json, args.csv]):
        if path.is_dir():
            raise CourseError(f"{path} is a folder: name a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)

    reports = []
    with tempfile.TemporaryDirectory(prefix="grade-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(Path(scratch), args.seed, args.memory, args.time_scale)
        for path in args.submissions:
            reports.append(grade(path, runner, expected))
            print(as_text(reports[-1]), flush=True)
    if args.json:
        write_json(args.json, reports, args.seed)
    if args.csv:
        write_csv(args.csv, reports)
        print(f"Wrote {args.csv}")
    return int(not all(report.assignment and report.complete for report in reports))


def assignment(phase: Phase, hunt: str | None) -> str:
    return f"phase {phase.number}" + (f", bug hunt {hunt}" if hunt else "")


def grade(path: Path, runner: Runner, expected: str | None = None) -> Report:
    """A submission that cannot be read gets a report that says so, and holds up nobody else."""
    try:
        submission = read_submission(path.expanduser())
        phase = find_phase(submission.phase)
        report = Report(str(path), assignment(phase, submission.hunt), notes=[*submission.notes])
        if expected not in (None, report.assignment):
            raise CourseError(f"this is {report.assignment}, but {expected} was set")
        _mark(report, submission, phase, runner)
        return report
    except (CourseError, OSError, RecursionError) as error:
        return Report(str(path), notes=[str(error)])


def _mark(report: Report, submission: Submission, phase: Phase, runner: Runner) -> None:
    reference, tests = read_sources(phase.engine), checks(phase)
    submission = upgrade(submission, reference)
    current = read_tasks(phase, submission.hunt)
    # An exercise that the course has gained since was handed out already solved.
    tasks = [task for task in current if task.name in submission.tasks]
    if not tasks or len(tasks) != len(submission.tasks):
        raise CourseError("its exercises are not this release's: use the release that made it")
    for task in tasks:
        if submission.tasks[task.name] != interface(reference, task):
            raise CourseError(
                f"exercise {task.name} has changed since this folder was made: "
                "grade it with the release that made it"
            )
    if len(tasks) < len(current):
        absent = ", ".join(task.name for task in current if task not in tasks)
        report.notes.append(f"not set in this folder, and so not graded: {absent}")
    if submission.handed_out != fingerprints(unsolved(reference, tasks)):
        report.notes.append(
            "made by another release of the course; code that the student left alone was "
            "updated. If a failure looks unfair, grade with the release that made it"
        )
    problems = unreadable(submission, reference)
    # A file that a later release added is not one that the student has lost.
    given = {name.partition("::")[0] for name in submission.handed_out} | set(submission.engine)
    report.notes += [note for file, note in problems.items() if file in given]

    points = points_for(phase, tasks)
    for task in tasks:
        others = [other for other in tasks if other is not task]
        hidden = [t.replace("::", ".").split(".")[-1] for other in others for t in other.targets]
        failure: str | None
        try:
            engine = engine_for(task, others, submission, reference, problems)
        except CourseError as error:
            failure = str(error)
        else:
            if task.interpreted and not find_spec("triton"):  # neither a pass nor a failure
                report.complete = False
                report.notes.append(
                    f"not graded, and left out of the total: {task.name} ({points[task.name]} "
                    "points) needs Triton. Grade on Linux, with requirements.txt installed"
                )
                continue
            files = {f"stepllm/{name}": content for name, content in engine.items()} | tests
            failure = runner.run(files, task.tests, task.cpu_seconds, hidden, task.interpreted)
        worth = points[task.name]
        report.marks.append(
            Mark(task.name, 0 if failure else worth, worth, failure or "all tests passed")
        )
