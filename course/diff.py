"""`python -m course diff 4`: what a phase, or one chapter of it, changes in the engine."""

import argparse
import difflib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .changes import Change, ChangedFile, changed_files
from .chapters import find_chapter, owners, read_chapters
from .definitions import Definition
from .phases import ROOT, Phase, find_phase

BOLD = "1"
COLOURS = {"+": "32", "-": "31", "@": "36"}  # by a line's first character: green, red, cyan

Selection = list[tuple[ChangedFile, list[Change]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", help="a number or a folder name")
    parser.add_argument("--chapter", help="show only the definitions that this chapter claims")
    parser.add_argument("--stat", action="store_true", help="only count the changed lines")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    phase = find_phase(args.phase, args.root)
    if args.chapter is None:
        selection = [(file, [file.whole()]) for file in changed_files(phase)]
    else:
        selection = _select_chapter(phase, args.chapter)
    if args.stat:
        _print_stat(selection)
    else:
        _print_diff(phase, selection)
    return 0


def _select_chapter(phase: Phase, name: str) -> Selection:
    chapter, chapters = find_chapter(phase, name), read_chapters(phase)
    selection = []
    for file in changed_files(phase):
        own = [c for c in file.definitions() if chapter in owners(chapters, file.path, c.name)]
        if own:
            selection.append((file, own))
    return selection


def _print_diff(phase: Phase, selection: Selection) -> None:
    previous = phase.previous() or phase
    for file, changes in selection:
        old = "/dev/null" if file.old is None else f"{previous.name}/stepllm/{file.path}"
        new = "/dev/null" if file.new is None else f"{phase.name}/stepllm/{file.path}"
        if file.binary:
            print(_paint(f"Binary files {old} and {new} differ", BOLD))
            continue
        print(_paint(f"--- {old}", BOLD))
        print(_paint(f"+++ {new}", BOLD))
        for change in changes:
            for line in _hunks(change):
                print(_paint(line, COLOURS.get(line[0])))


def _print_stat(selection: Selection) -> None:
    width = max((len(file.path) for file, _ in selection), default=0)
    added = removed = 0
    for file, changes in selection:
        signs = [line[0] for change in changes for line in _hunks(change)]
        plus, minus = signs.count("+"), signs.count("-")
        added, removed = added + plus, removed + minus
        counts = _paint(f"{plus:+6}", COLOURS["+"]) + _paint(f"{f'-{minus}':>6}", COLOURS["-"])
        print(f"{file.path:{width}} {'binary'.rjust(12) if file.binary else counts}")
    print(f"{len(selection)} file{'' if len(selection) == 1 else 's'}, +{added} -{removed} lines")


def _hunks(change: Change) -> Iterator[str]:
    """A unified diff of one definition, numbered by its place in the file."""
    old, new = change.old, change.new
    matcher = difflib.SequenceMatcher(None, old.lines, new.lines, autojunk=False)
    for group in matcher.get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_stop, _, new_stop) = group[0], group[-1]
        spans = f"-{_span(old, old_start, old_stop)} +{_span(new, new_start, new_stop)}"
        yield f"@@ {spans} @@ {change.name}".rstrip()
        for tag, i, i_stop, j, j_stop in group:
            yield from _marked(" " if tag == "equal" else "-", old.lines[i:i_stop])
            if tag != "equal":
                yield from _marked("+", new.lines[j:j_stop])


def _span(definition: Definition, start: int, stop: int) -> str:
    return f"{definition.line_numbers[start] if stop > start else 0},{stop - start}"


def _marked(sign: str, lines: tuple[str, ...]) -> Iterator[str]:
    for line in lines:
        yield sign + line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _paint(text: str, colour: str | None) -> str:
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{colour}m{text}\x1b[0m"
    return text
