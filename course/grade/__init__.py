"""`python -m course grade`: score students' folders with the course's own tests."""

import argparse
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .. import CourseError
from ..capstone.starter import MANIFEST as CAPSTONE_MANIFEST
from ..homework.starter import MANIFEST
from ..homework.tasks import unit_to_set
from ..phases import ROOT, Phase, find_phase
from .marking import contained, mark
from .private import Private, checked_private
from .releases import PUBLISHED, Assignment, Release, assignment_of, find_release, load, name_of
from .report import Report, as_text, write_csv, write_json
from .runner import Runner
from .saving import Output, claim, csv_beside
from .submission import checksum, file_names, read_submission

USUAL_MIB, LEAST_MIB = 4096, 1024  # for --memory, if it is not given
OWN_MIB = 1024  # for the grader and the process that it forks from, beside what --memory allows
RELEASE_HELP = "accept only folders from this commit or copy of the course, and from this checkout"
CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@dataclass(frozen=True)
class Terms:
    """What the instructor has said about the submissions."""

    expected: str | None = None  # the one assignment to accept, as a report names it
    releases: tuple[Release, ...] = ()  # if any, the only ones to accept besides this checkout
    private: Path | None = None


NO_TERMS = Terms()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("submissions", nargs="+", type=Path, metavar="DIR", help="a student's folder or zip")
    add("--json", type=Path, metavar="FILE", help="write Gradescope's results.json")
    add("--csv", type=Path, metavar="FILE", help="a row each (a class's default: beside --json)")
    add("--seed", type=int, help="vary the inputs (default: 0, and a new one for a capstone)")
    add("--phase", help="accept only this phase's exercises, or only the `capstone`")
    add("--track", metavar="NAME", help="with --phase electives: accept only this track")
    add("--bug", metavar="NAME", help="with --phase: accept only this bug hunt")
    add("--private", type=Path, metavar="DIR", help="with --phase: tests of your own")
    add("--release", action="append", default=[], metavar="COMMIT", help=RELEASE_HELP)
    add("--memory", type=int, metavar="MIB", help="limit (default: 4096, or what a container has)")
    add("--time-scale", type=float, default=1, metavar="X", help="multiply the time limits")


def run(args: argparse.Namespace, done: Sequence[Report] = ()) -> int:
    """The status is 0 whatever the scores, and 1 if a submission could not be graded in full.

    `done` are the reports that the first submissions have from an earlier run.
    """
    args.memory = memory_limit(args.memory)
    capstone_seed = secrets.randbits(32) if args.seed is None else args.seed
    args.seed = args.seed or 0
    if not (args.memory > 0 and args.time_scale > 0 and 0 <= args.seed < 2**32):
        raise CourseError("--memory and --time-scale must be positive, --seed from 0 to 2**32 - 1")
    for option in "track", "bug", "private":
        if getattr(args, option) and args.phase is None:
            raise CourseError(f"--{option} needs --phase")
    releases = tuple(map(find_release, args.release))
    terms = Terms(args.phase, releases, args.private and args.private.expanduser())
    if args.phase == "capstone":
        if args.track or args.bug or args.private or releases:
            raise CourseError("the capstone takes no --track, --bug, --private or --release")
    elif args.phase is not None:
        phase = unit_to_set(find_phase(args.phase), args.track, args.bug)
        terms = replace(terms, expected=title_of(phase, args.bug))
        likeliest = first_to_set(phase, args.bug, releases)

    reports = list(done)
    with ExitStack() as stack:
        outputs = open_outputs(args, stack)
        scratch = tempfile.TemporaryDirectory(prefix="grade-", ignore_cleanup_errors=True)
        runner = Runner(Path(stack.enter_context(scratch)), args.seed, args.memory, args.time_scale)
        if terms.private:
            private = checked_private(terms.private, likeliest, runner)
            for test, owner in private.owners.items():  # which shows up a misspelt name
                print(f"{test} counts for {owner or 'the answers together'}")
        save(outputs, reports, args)
        for path in args.submissions[len(done) :]:
            before = checksum(Path(os.path.expanduser(path)))
            report = grade(path, runner, terms, capstone_seed)
            reports.append(replace(report, checksum=before))
            save(outputs, reports, args)
            print(as_text(reports[-1]), flush=True)
    if "csv" in outputs and outputs["csv"].is_saved:
        print(f"Wrote {outputs['csv'].path}")
    is_saved = all(output.is_saved for output in outputs.values())
    return int(not (is_saved and all(report.assignment and report.complete for report in reports)))


def open_outputs(args: argparse.Namespace, stack: ExitStack) -> dict[str, Output]:
    """The files to write, by kind. They are this run's alone until the stack is closed."""
    named = {kind: path for kind in ("json", "csv") if (path := getattr(args, kind))}
    if len({path.resolve() for path in named.values()}) < len(named):
        raise CourseError("--json and --csv name the same file")
    for path in named.values():
        if path.is_dir():
            raise CourseError(f"{path} is a folder: name a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(claim(path))
    outputs = {kind: Output(path) for kind, path in named.items()}
    if list(named) == ["json"] and len(args.submissions) > 1 and (path := csv_beside(args.json)):
        stack.enter_context(claim(path))
        outputs["csv"] = Output(path, is_named=False)
    return outputs


def save(outputs: dict[str, Output], reports: list[Report], args: argparse.Namespace) -> None:
    waiting = [str(path) for path in args.submissions[len(reports) :]]
    writers = {
        "json": partial(write_json, reports=reports, seed=args.seed, waiting=waiting),
        "csv": partial(write_csv, reports=reports),
    }
    # Until a class has its first marks, those of an earlier run are worth more than none.
    if reports or len(waiting) == 1:
        for kind, output in outputs.items():
            output.save(writers[kind], is_last=not waiting)


def memory_limit(asked: int | None) -> int:
    """A limit above the container's would let one greedy answer kill the grader."""
    for file in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            size = int(Path(file).read_bytes()) // 2**20
            limit = max(LEAST_MIB, min(USUAL_MIB, size - OWN_MIB)) if asked is None else asked
            if size < limit + OWN_MIB:
                print(
                    f"warning: this container has {size} MiB, and may be killed before --memory "
                    f"{limit} acts. Give it {OWN_MIB} more than that",
                    file=sys.stderr,
                )
            return limit
    return USUAL_MIB if asked is None else asked


def title_of(phase: Phase, hunt: str | None) -> str:
    return phase.title + (f", bug hunt {hunt}" if hunt else "")


def first_to_set(phase: Phase, hunt: str | None, named: Sequence[Release]) -> Assignment:
    """Refuses, before any work, a hunt that no accepted release has."""
    for release in [*named, ROOT] if named else [ROOT, *PUBLISHED]:
        with suppress(CourseError):
            return load(release, phase, hunt)
    return load(ROOT, phase, hunt)


def grade(path: Path, runner: Runner, terms: Terms = NO_TERMS, capstone_seed: int = 0) -> Report:
    """Whatever goes wrong with a submission goes into its report, and holds up nobody else."""
    report = Report(str(path))
    with contained(report, "this submission"):
        try:
            path_read = Path(os.path.expanduser(path))
            if _is_capstone(path_read, terms.expected):
                from . import capstone  # which loads torch into the grader's own process

                capstone.mark(report, path_read, replace(runner, seed=capstone_seed))
            else:
                _grade(report, path_read, runner, terms)
        except CourseError as error:
            return Report(str(path), notes=[*report.notes, str(error)])
    return report


def _is_capstone(path: Path, expected: str | None) -> bool:
    try:
        names = file_names(path)
    except OSError as error:
        raise CourseError(str(error)) from None
    if CAPSTONE_MANIFEST in names and MANIFEST not in names:
        if expected not in (None, "capstone"):
            raise CourseError(f"this is the capstone, but {expected} was set")
        return True
    return expected == "capstone"


def _grade(report: Report, path: Path, runner: Runner, terms: Terms) -> None:
    try:
        submission = read_submission(path)
    except OSError as error:
        raise CourseError(str(error)) from None
    report.notes += submission.notes
    phase = replace(find_phase(submission.phase), track=submission.track)
    report.assignment = title_of(phase, submission.hunt)
    if terms.expected not in (None, report.assignment):
        raise CourseError(f"this is {report.assignment}, but {terms.expected} was set")
    # Where marks count, a student must not be able to choose a commit whose tests were weak.
    any_commit = not (terms.expected or terms.releases)
    assignment = assignment_of(submission, phase, terms.releases or PUBLISHED, any_commit)
    if assignment.release != ROOT:
        report.notes.append(f"graded by release {name_of(assignment.release)}, which handed it out")
    private = checked_private(terms.private, assignment, runner) if terms.private else Private()
    # A folder of its own: Numba cannot always tell one student's compiled kernel from another's.
    runner.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runner.scratch, ignore_cleanup_errors=True) as scratch:
        mark(report, submission, assignment, replace(runner, scratch=Path(scratch)), private)
