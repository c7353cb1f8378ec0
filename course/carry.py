"""`python -m course carry 4`: merge the edits made in one phase into all later steps.

A file is stored once in each phase, and once more for each chapter that has an earlier version of
it. Each copy gets a three-way merge with the copy before it, as committed and as it is now. Nothing
is remembered between runs. A copy that has the edit merges to itself, so a second run is harmless.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import CourseError
from .phases import PHASE_HELP, ROOT, Phase, find_phase, is_binary
from .steps import EXERCISES, PARTS, Step, find_step, steps_of

CONFLICT_MARKER = re.compile(rb"^<{7} ", re.MULTILINE)


@dataclass(frozen=True)
class Edit:
    source: Step  # whose folder holds the edited copy
    path: str  # such as "stepllm/engine.py"
    before: bytes | None  # None where the file does not exist
    after: bytes | None


class Conflict(Exception):
    """An edit that a person must merge."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", help=f"the phase that you edited: {PHASE_HELP}")
    parser.add_argument(
        "paths",
        nargs="*",
        default=[],
        help="carry only these files or folders, relative to the phase or to the current folder",
    )
    parser.add_argument("--chapter", help="start from this chapter's step, as after a conflict")
    parser.add_argument(
        "--base", default="HEAD", metavar="REV", help="the commit before the edits (default: HEAD)"
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    phase = find_phase(args.phase, args.root)
    steps, files = steps_of(phase), _files(phase, args.base, args.paths)
    edits: dict[str, Edit] = {}  # the latest of each file
    if args.chapter:  # a step's files are stored in its own folder, or else in an earlier one
        start = steps.index(find_step(phase, args.chapter, "carry")) + 1
        for step in filter(None, [steps[0].previous(), *steps[:start]]):
            edits = _pick_up(step, files, edits, args.base)
        steps = steps[start:]
    found = bool(edits)
    for step in steps + [step for later in phase.later() for step in steps_of(later)]:
        files = files if step.phase == phase else set(edits)
        if conflicts := _merge_into(step, edits, args.base):
            sys.stdout.flush()
            print(*conflicts, _how_to_go_on(step, files, args.base), sep="\n", file=sys.stderr)
            return 1
        edits = _pick_up(step, files, edits, args.base)
        found |= bool(edits)
    if not found:
        print(f"Nothing to carry: no edits since {args.base}. For committed ones, use --base.")
    return 0


def _files(phase: Phase, base: str, paths: list[str]) -> set[str]:
    """The files to carry: those with an edit in any of the phase's copies, or else those named."""
    _git(phase.path, "rev-parse", "--git-dir")  # Outside a repository, git's words say it best.
    try:
        _git(phase.path, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    except CourseError:
        raise CourseError(f"{base!r} is not a commit") from None
    if not _git(phase.path, "ls-tree", base, "--", "stepllm"):
        raise CourseError(f"{phase.name} is not in {base}, so its edits cannot be told apart")
    if paths:  # after a conflict, one may be a new file that has yet to reach this phase
        known = {name for p in (phase.previous() or phase, phase) for name in _listed(p, base)}
        names = {name for path in paths for name in _select(phase, path, known)}
    else:
        names = _listed(phase, base, only_edited=True)
    return {re.sub(r"^chapters/\w+/", "", name) for name in names}


def _listed(phase: Phase, base: str, only_edited: bool = False) -> set[str]:
    commands = [
        ["ls-files", "-z", "--exclude-standard", "-o" if only_edited else "-co"],
        ["diff", "-z", "--name-only", "--relative", "--no-renames", base],
    ]
    listings = [_git(phase.path, *words, "--", *PARTS, "chapters") for words in commands]
    names = b"".join(listings).decode("utf-8").split("\0")
    return {name for name in names if name and not name.startswith(EXERCISES)}


def _select(phase: Phase, path: str, files: set[str]) -> set[str]:
    for start in (phase.path, phase.path.parent, Path.cwd()):
        wanted = (start / path).resolve()
        if chosen := {file for file in files if (phase.path / file).is_relative_to(wanted)}:
            return chosen
    raise CourseError(f"{path} is not in the stepllm/, tests/ or chapters/ of {phase.name}")


def _pick_up(step: Step, files: set[str], edits: dict[str, Edit], base: str) -> dict[str, Edit]:
    """Where the step has its own copy of a file, that copy's edit is the one to pass on."""
    edits = dict(edits)
    for file in sorted(files):
        after = _read(step.folder / file)
        if after is None and not step.is_last:
            continue
        if after and CONFLICT_MARKER.search(after):
            raise CourseError(f"{_label(step, file)} still has conflict markers")
        before = _committed(step, file, base)
        if before == after:
            edits.pop(file, None)
        elif before is not None or step.is_last:  # a newly stored version is no edit of a later one
            edits[file] = Edit(step, file, before, after)
    return edits


def _merge_into(step: Step, edits: dict[str, Edit], base: str) -> list[str]:
    """Make the edits in the copies that the step stores, and return the conflicts."""
    conflicts = []
    for edit in edits.values():
        # A file that a phase dropped stays dropped. A new one has no earlier versions to store.
        if (step.folder / edit.path).exists() or (step.is_last and edit.before is None):
            try:
                print(f"{_apply(edit, step, base):10} {_label(step, edit.path)}")
            except Conflict as conflict:
                conflicts.append(f"conflict in {_label(step, edit.path)}: {conflict}")
    return conflicts


def _apply(edit: Edit, step: Step, base: str) -> str:
    """Make the edit in the step's copy, and say in a word what that took."""
    target = step.folder / edit.path
    current = _read(target)
    if current == edit.after:
        return "up to date"
    if edit.after is None:
        if current != edit.before:
            raise Conflict("you deleted it, but this step changed it; left as it was")
        target.unlink()
        return "deleted"
    if current is None or current == edit.before:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(edit.after)
        return "added" if current is None else "updated"
    if any(is_binary(content) for content in (current, edit.before or b"", edit.after)):
        raise Conflict("both steps changed this binary file; left as it was")
    if CONFLICT_MARKER.search(current):
        raise Conflict("it still has conflict markers; left as it was")

    merged, clean = _merge(step, current, edit)
    if not clean and current != _committed(step, edit.path, base):
        # These may be the resolution of this very conflict, and git has no copy of them.
        raise Conflict(f"it has edits since {base} that overlap yours; left as it was")
    if merged == current:
        return "up to date"
    target.write_bytes(merged)
    if not clean:
        line = merged.partition(b"<<<<<<< ")[0].count(b"\n") + 1
        raise Conflict(f"both versions are between the markers from line {line}")
    return "merged"


def _merge(step: Step, current: bytes, edit: Edit) -> tuple[bytes, bool]:
    """The merged text, and whether it is free of conflicts."""
    command = ["git", "merge-file", "--stdout", "-L", step.name, "-L", "base"]
    command += ["-L", edit.source.name, "current", "before", "after"]
    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(command[-3:], (current, edit.before, edit.after), strict=True):
            Path(folder, name).write_bytes(content or b"")
        result = subprocess.run(command, cwd=folder, capture_output=True)
    if not 0 <= result.returncode <= 127:  # Up to 127, the status counts conflicts.
        raise CourseError(f"git could not merge {_label(step, edit.path)}: {_complaint(result)}")
    return result.stdout, result.returncode == 0


def _how_to_go_on(step: Step, files: set[str], base: str) -> str:
    if step.is_last and not step.phase.later():
        return "Resolve that by hand. This is the last step, so nothing else is left to carry."
    command = ["python", "-m", "course", "carry", step.phase.key]
    command += [*sorted(files), "--chapter", step.chapter.name]
    command += [] if base == "HEAD" else ["--base", base]
    return (
        "Later steps are untouched. Resolve that by hand and, before you commit, go on with:\n"
        f"  {shlex.join(command)}"
    )


def _label(step: Step, file: str) -> str:
    return (step.folder / file).relative_to(step.phase.path.parent).as_posix()


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _committed(step: Step, file: str, base: str) -> bytes | None:
    root, path = step.phase.path.parent, _label(step, file)
    if not _git(root, "ls-tree", base, "--", path):
        return None
    return _git(root, "cat-file", "--filters", f"{base}:./{path}")


def _git(folder: Path, *words: str) -> bytes:
    result = subprocess.run(["git", *words], cwd=folder, capture_output=True)
    if result.returncode:
        raise CourseError(f"git {words[0]}: {_complaint(result)}")
    return result.stdout


def _complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    return result.stderr.decode("utf-8", "replace").partition("\n")[0]
