"""`python -m course carry 4`: merge the edits made in one phase into all later phases.

Each later copy of an edited file gets a three-way merge: the copy itself, the file as committed,
and the file as edited. Nothing is remembered between runs. A copy that already has the edit
merges to itself, so running the command again is harmless.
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
from .phases import ROOT, Phase, find_phase, is_binary

CARRIED = ("stepllm", "tests")
CONFLICT_MARKER = re.compile(rb"^<{7} ", re.MULTILINE)


@dataclass(frozen=True)
class Edit:
    source: Phase
    path: str  # relative to the phase folder
    before: bytes | None  # None where the file does not exist
    after: bytes | None


class Conflict(Exception):
    """An edit that a person must merge."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", help="the phase that you edited: a number or a folder name")
    parser.add_argument(
        "paths",
        nargs="*",
        default=[],
        help="carry only these files or folders, relative to the phase or to the current folder",
    )
    parser.add_argument(
        "--base", default="HEAD", metavar="REV", help="the commit before the edits (default: HEAD)"
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    source = find_phase(args.phase, args.root)
    edits = _find_edits(source, args.base, args.paths)
    if not edits:
        print(f"Nothing to carry: no edits since {args.base}. For committed ones, use --base.")
        return 0
    for phase in source.later():
        # A file that this phase dropped stays dropped, and a later namesake is another file.
        edits = [e for e in edits if None in (e.before, e.after) or (phase.path / e.path).exists()]
        conflicts = []
        for edit in edits:
            try:
                print(f"{_apply(edit, phase, args.base):10} {phase.name}/{edit.path}")
            except Conflict as conflict:
                conflicts.append(f"conflict in {phase.name}/{edit.path}: {conflict}")
        if conflicts:
            sys.stdout.flush()
            print(*conflicts, _how_to_go_on(phase, edits, args.base), sep="\n", file=sys.stderr)
            return 1
    return 0


def _find_edits(source: Phase, base: str, paths: list[str]) -> list[Edit]:
    _git(source, "rev-parse", "--git-dir")  # Outside a repository, git's own words say it best.
    try:
        _git(source, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    except CourseError:
        raise CourseError(f"{base!r} is not a commit") from None
    committed = _names(_git(source, "ls-tree", "-rz", "--name-only", base, "--", *CARRIED))
    if not committed:
        raise CourseError(f"{source.name} is not in {base}, so its edits cannot be told apart")
    present = _git(source, "ls-files", "-z", "-co", "--exclude-standard", "--", *CARRIED)
    files = committed | _names(present)
    if paths:
        files = {file for path in paths for file in _select(source, path, files)}

    edits = []
    for file in sorted(files):
        before, after = _committed(source, file, base), _read(source.path / file)
        if before != after:
            if after and CONFLICT_MARKER.search(after):
                raise CourseError(f"{source.name}/{file} still has conflict markers")
            edits.append(Edit(source, file, before, after))
    return edits


def _select(source: Phase, path: str, files: set[str]) -> set[str]:
    for start in (source.path, source.path.parent, Path.cwd()):
        wanted = (start / path).resolve()
        if chosen := {file for file in files if (source.path / file).is_relative_to(wanted)}:
            return chosen
    raise CourseError(f"{path} is not in the stepllm/ or tests/ of {source.name}")


def _apply(edit: Edit, phase: Phase, base: str) -> str:
    """Make the edit in `phase`, and say in a word what that took."""
    target = phase.path / edit.path
    current = _read(target)
    if current == edit.after:
        return "up to date"
    if edit.after is None:
        if current != edit.before:
            raise Conflict("you deleted it, but this phase changed it; left as it was")
        target.unlink()
        return "deleted"
    if current is None or current == edit.before:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(edit.after)
        return "added" if current is None else "updated"
    if any(is_binary(content) for content in (current, edit.before or b"", edit.after)):
        raise Conflict("both phases changed this binary file; left as it was")
    if CONFLICT_MARKER.search(current):
        raise Conflict("it still has conflict markers; left as it was")

    merged, clean = _merge(phase, current, edit)
    if not clean and current != _committed(phase, edit.path, base):
        # These may be the resolution of this very conflict, and git has no copy of them.
        raise Conflict(f"it has edits since {base} that overlap yours; left as it was")
    if merged == current:
        return "up to date"
    target.write_bytes(merged)
    if not clean:
        line = merged.partition(b"<<<<<<< ")[0].count(b"\n") + 1
        raise Conflict(f"both versions are between the markers from line {line}")
    return "merged"


def _merge(phase: Phase, current: bytes, edit: Edit) -> tuple[bytes, bool]:
    """The merged text, and whether it is free of conflicts."""
    command = ["git", "merge-file", "--stdout", "-L", phase.name, "-L", "base"]
    command += ["-L", edit.source.name, "current", "before", "after"]
    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(command[-3:], (current, edit.before, edit.after), strict=True):
            Path(folder, name).write_bytes(content or b"")
        result = subprocess.run(command, cwd=folder, capture_output=True)
    if not 0 <= result.returncode <= 127:  # Up to 127, the status counts conflicts.
        raise CourseError(f"git could not merge {phase.name}/{edit.path}: {_complaint(result)}")
    return result.stdout, result.returncode == 0


def _how_to_go_on(phase: Phase, edits: list[Edit], base: str) -> str:
    if not phase.later():
        return "Resolve that by hand. This is the last phase, so nothing else is left to carry."
    command = ["python", "-m", "course", "carry", str(phase.number)]
    command += [edit.path for edit in edits] + ([] if base == "HEAD" else ["--base", base])
    return (
        "Later phases are untouched. Resolve that by hand and, before you commit, go on with:\n"
        f"  {shlex.join(command)}"
    )


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _committed(phase: Phase, path: str, base: str) -> bytes | None:
    if not _git(phase, "ls-tree", base, "--", path):
        return None
    return _git(phase, "cat-file", "--filters", f"{base}:./{path}")


def _git(phase: Phase, *words: str) -> bytes:
    result = subprocess.run(["git", *words], cwd=phase.path, capture_output=True)
    if result.returncode:
        raise CourseError(f"git {words[0]}: {_complaint(result)}")
    return result.stdout


def _complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    return result.stderr.decode("utf-8", "replace").partition("\n")[0]


def _names(listing: bytes) -> set[str]:
    return set(listing.decode("utf-8").split("\0")) - {""}
