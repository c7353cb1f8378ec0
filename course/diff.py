"""`python -m course diff 4`: what a phase, or one chapter of it, changes in the engine.

The output is a patch. `patch -p1` and `git apply` skip the words at its top.
"""

import argparse
import os
import sys
import textwrap
from pathlib import Path

from .changes import ChangedFile, count_lines, engine_changes
from .phases import PHASE_HELP, ROOT, find_phase
from .steps import Step, find_step, steps_of

BOLD = "1"
COLOURS = {"+": "32", "-": "31", "@": "36"}  # by a line's first character: green, red, cyan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", help=PHASE_HELP)
    parser.add_argument("--chapter", help="only this chapter's step, against the step before")
    parser.add_argument("--stat", action="store_true", help="only count the changed lines")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    phase = find_phase(args.phase, args.root)
    steps = steps_of(phase) if args.chapter is None else [find_step(phase, args.chapter)]
    files = engine_changes(steps)
    if args.stat:
        _print_stat(files)
    else:
        _print_opening(steps, files)
        _print_patch([file for file in files if not file.binary])
    return 0


def _print_opening(steps: list[Step], files: list[ChangedFile]) -> None:
    for step in steps:
        print(_paint(step.title, BOLD))
        print(textwrap.indent(textwrap.fill(step.chapter.look_for, 96), "  "), end="\n\n")
    if len(steps) > 1:
        print("These chapters are mixed below. To read one at a time, add --chapter NAME.\n")
    for file in files:
        if file.binary:
            print(f"{file.path} is binary, so the patch leaves it out.\n")


def _print_patch(files: list[ChangedFile]) -> None:
    for file in files:
        old, new = f"a/{file.path}", f"b/{file.path}"
        header = [f"diff --git {old} {new}"]
        if file.old is None:
            header, old = [*header, "new file mode 100644"], "/dev/null"
        if file.new is None:
            header, new = [*header, "deleted file mode 100644"], "/dev/null"
        if file.old or file.new:  # an empty file has no hunk to introduce
            header += [f"--- {old}", f"+++ {new}"]
        for line in header:
            print(_paint(line, BOLD))
        for line in file.hunks():
            print(_paint(line, COLOURS.get(line[0])))


def _print_stat(files: list[ChangedFile]) -> None:
    names = [file.path.removeprefix("stepllm/") for file in files]
    for name, file in zip(names, files, strict=True):
        plus, minus = count_lines([file])
        counts = _paint(f"{plus:+6}", COLOURS["+"]) + _paint(f"{f'-{minus}':>6}", COLOURS["-"])
        print(f"{name:{max(map(len, names))}} {'binary'.rjust(12) if file.binary else counts}")
    added, removed = count_lines(files)
    print(f"{len(files)} file{'' if len(files) == 1 else 's'}, +{added} -{removed} lines")


def _paint(text: str, colour: str | None) -> str:
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{colour}m{text}\x1b[0m"
    return text
