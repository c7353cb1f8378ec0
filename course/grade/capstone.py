"""A capstone submission's report."""

from functools import cache
from pathlib import Path
from typing import Any

from .. import CourseError
from ..capstone.judge import Judge
from ..capstone.referee.score import MANIFEST, fingerprint
from ..capstone.starter import FORMAT_VERSION, reference
from .report import Mark, Report
from .runner import Runner
from .submission import Files, find_engine


def mark(report: Report, path: Path, runner: Runner) -> None:
    fields, engine, notes = find_engine(path, MANIFEST, _is_untouched)
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise CourseError(
            f"{MANIFEST} has format version {version!r} and this grader reads "
            f"{FORMAT_VERSION}: grade it with the release that made it"
        )
    report.assignment, report.seed = "capstone", runner.seed
    report.notes += notes
    if fields.get("handed_out") != fingerprint(reference()):
        report.notes.append("made by another release, but compared with this release's engine")
    scores = _judge(runner).score(engine)
    report.marks.append(Mark("capstone", scores.counted, 1, scores.explanation))
    report.leaderboard = {"counted": scores.counted, "wall_clock": scores.wall_clock}


def _is_untouched(fields: dict[str, Any], engine: Files) -> bool:
    return bool(fields["handed_out"] == fingerprint(engine))


@cache
def _judge(runner: Runner) -> Judge:
    """One for a whole class, so that the reference is compiled once."""
    return Judge(runner.scratch / "capstone", runner.seed, runner.memory_mib, runner.time_scale)
