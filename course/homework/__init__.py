"""`python -m course homework`: write a student's copy of a phase, or of a track of electives."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import CourseError
from ..chapters import all_units, find_unit, units_of
from ..phases import PHASE_HELP, Phase, find_phase, refuse_used_folder, write_files
from .handout import answer_key
from .starter import read_sources, release_of, scripts, starter
from .tasks import read_exercises, read_hunts, read_questions, unit_to_set


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", nargs="?", help=PHASE_HELP)
    parser.add_argument("--track", metavar="NAME", help="which track of the electives")
    parser.add_argument("--bug", metavar="NAME", help="plant this fault instead of the exercises")
    parser.add_argument("--seed", type=int, default=0, help="vary the written questions' numbers")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder")
    action.add_argument("--list", action="store_true", help="show the exercises and bug hunts")
    action.add_argument("--rubric", action="store_true", help="print the instructor's key")


def run(args: argparse.Namespace) -> int:
    if args.phase is None:
        if args.track or not args.list:
            raise CourseError("name a phase, as in `homework 4 --out DIR`, or use --list alone")
        print("\n\n".join(map(listing, all_units())))
        return 0
    phase = find_phase(args.phase)
    if args.list:
        units = [find_unit(phase, args.track)] if args.track else units_of(phase)
        print("\n\n".join(map(listing, units)))
        return 0
    phase = unit_to_set(phase, args.track, args.bug)
    if args.rubric:
        print(answer_key(phase, args.seed, measurements(phase, args.seed)), end="")
        return 0
    name = f"homework-{phase.track}" if phase.track else f"homework{phase.key}"
    default = Path(f"{name}-{args.bug}" if args.bug else name)
    folder = (args.out or default).expanduser()
    write_homework(phase, folder, args.bug, args.seed)
    print(f"Wrote {folder}. Start with {folder / 'README.md'}")
    if release_of(phase) is None:
        print(
            "warning: no commit holds this homework. Commit it, or keep this copy of the course: "
            "once it has changed, grading needs --release",
            file=sys.stderr,
        )
    return 0


def write_homework(phase: Phase, folder: Path, hunt: str | None = None, seed: int = 0) -> None:
    refuse_used_folder(folder)
    write_files(folder, starter(phase, hunt, seed))


def measurements(phase: Phase, seed: int) -> list[str]:
    """What each written question's script prints when the reference runs it."""
    printed = [""] * len(read_questions(phase))
    with tempfile.TemporaryDirectory(prefix="key-", ignore_cleanup_errors=True) as scratch:
        write_files(Path(scratch, "stepllm"), read_sources(phase.engine))
        for name, script in scripts(phase, None, seed).items():
            write_files(Path(scratch), {name: script})
            command = [sys.executable, "-m", f"questions.{Path(name).stem}"]
            env = os.environ | {"PYTHONUTF8": "1"}
            done = subprocess.run(
                command, cwd=scratch, env=env, capture_output=True, encoding="utf-8"
            )
            if done.returncode:
                raise CourseError(f"{name} fails on the reference:\n{done.stderr}")
            printed[int(Path(name).stem[1:]) - 1] = done.stdout
    return printed


def listing(phase: Phase) -> str:
    tasks = [*read_exercises(phase), *read_hunts(phase)]
    lines = [
        f"  {type(task).__name__.lower():9}{task.name:22}"
        f"{task.points:3} points {task.minutes:3} min  {task.title}"
        for task in tasks
    ]
    return "\n".join([f"{phase.name} --track {phase.track}" if phase.track else phase.name, *lines])
