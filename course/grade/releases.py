"""A folder is graded by the engine, tests and exercises of the release that handed it out.

A student can edit `homework.json`, so its word only says where to look. A release is this checkout,
a commit in its history, or another copy of the course, and only its data is read: the grader that
runs is always this one.
"""

import ast
import io
import re
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from .. import CourseError
from ..git import git
from ..homework.source import digest
from ..homework.starter import MANIFEST, checks, definitions, fingerprints, read_sources, unsolved
from ..homework.tasks import HUNTS, Task, read_exercises, read_hunts, read_tasks
from ..phases import ROOT, Phase
from .submission import Submission, edits

PUBLISHED = (  # the newest first
    "df5bc7e1fb26d88683b0589999d69fc3a55d6069",
    "8f07b17c770f35f059e242fe9c5bc574d67cff80",
)
Release = Path | str  # a copy of the course, or the full name of a commit


@dataclass(frozen=True, eq=False)
class Assignment:
    """One phase's exercises, or one hunt, as some release has them."""

    release: Release
    reference: dict[str, bytes]
    checks: dict[str, bytes]  # the files beside the engine
    tasks: list[Task]
    names: list[str]  # of all the phase's exercises and hunts


def find_release(name: str) -> Release:
    """What an instructor means by `--release`."""
    if (folder := Path(name).expanduser() / "course").is_dir():
        return folder.parent.resolve()
    if commit := git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return commit.decode().strip()
    raise CourseError(f"--release {name} is neither a commit here nor a copy of the course")


def name_of(release: Release) -> str:
    return release[:7] if isinstance(release, str) else str(release)


@cache
def load(release: Release, phase: Phase, hunt: str | None) -> Assignment:
    if isinstance(release, str):
        archive = git("archive", "--format=zip", "-0", release, "--", phase.name, HUNTS)
        if archive is None:
            raise CourseError(f"commit {name_of(release)} is missing, or has no {phase.name}")
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(archive)) as files:
            files.extractall(folder)
            return replace(load(Path(folder), phase, hunt), release=release)
    phase = replace(phase, path=release / phase.name)
    whole = replace(phase, track="")
    names = [task.name for task in [*read_exercises(whole), *read_hunts(whole)]]
    tasks = read_tasks(phase, hunt)
    return Assignment(release, read_sources(phase.engine), checks(phase), tasks, names)


def load_all(releases: Sequence[Release], phase: Phase, hunt: str | None) -> list[Assignment]:
    """From those releases that are at hand, and that set this."""
    found = []
    for release in releases:
        with suppress(CourseError):
            found.append(load(release, phase, hunt))
    return found


def assignment_of(
    submission: Submission, phase: Phase, accepted: Sequence[Release], any_commit: bool
) -> Assignment:
    """Of this checkout and the `accepted` releases, the one whose folder this is.

    With `any_commit`, the commit that the folder records is accepted too.
    """
    for today in load_all([ROOT], phase, submission.hunt):
        if fingerprints(unsolved(today.reference, today.tasks)) == submission.handed_out:
            return today
    recorded = [submission.release] if re.fullmatch("[0-9a-f]{40,64}", submission.release) else []
    if any_commit:
        accepted = [*accepted, *filter(_is_in_history, recorded)]
    assignments = load_all([ROOT, *accepted], phase, submission.hunt)
    fitting = [one for one in assignments if _hands_out(one, submission.handed_out)]
    if not fitting:
        raise CourseError(_what_to_do(recorded, accepted))
    # The code has the last word, so an old manifest in a new folder does not bring old tests.
    return min([*fitting, *assignments], key=lambda one: _distance(submission, one))


def _is_in_history(commit: str) -> bool:
    return git("merge-base", "--is-ancestor", commit, "HEAD") is not None


def _is_here(release: Release) -> bool:
    return isinstance(release, Path) or git("cat-file", "-e", release) is not None


def _hands_out(assignment: Assignment, handed_out: Mapping[str, str]) -> bool:
    """Each Python writes f-strings in its own way, so code that holds one is not compared."""
    ours = definitions(unsolved(assignment.reference, assignment.tasks))
    return ours.keys() == handed_out.keys() and all(
        digest(node) == handed_out[key] or any(isinstance(n, ast.JoinedStr) for n in ast.walk(node))
        for key, node in ours.items()
    )


def _distance(submission: Submission, assignment: Assignment) -> int:
    """How many of the student's definitions are not this release's."""
    count, ours = 0, fingerprints(assignment.reference)
    for file, source in submission.engine.items():
        with suppress(SyntaxError, ValueError, RecursionError):  # these are reported later
            count += len(edits({file: source}, ours))
    return count


def _what_to_do(recorded: Sequence[str], accepted: Sequence[Release]) -> str:
    wanted = recorded or accepted
    if missing := [name_of(release) for release in wanted if not _is_here(release)]:
        return (
            f"this folder is from another release, and this copy of the course has no commit "
            f"{' or '.join(missing)}: grade in a full clone (`git fetch --unshallow`), or add "
            "--release DIR, a copy of the course that handed it out"
        )
    return (
        f"no accepted release handed this folder out. If {MANIFEST} was edited, copy it back from "
        f"the folder that was set. If you set it from another commit, add --release "
        f"{name_of(recorded[0]) if recorded else 'COMMIT'}"
    )
