"""`python -m course history --out DIR`: the course as a git repository, a commit for each step."""

import argparse
import subprocess
import textwrap
from collections.abc import Iterator
from pathlib import Path

from . import CourseError
from .checkout import standalone
from .phases import ROOT, refuse_used_folder
from .steps import Step, all_steps

# With git's own line ends and no litter, `git bisect run pytest` finds a clean tree every time.
SETTINGS = {".gitattributes": b"* -text\n", ".gitignore": b"__pycache__/\n.hypothesis/\n"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("history"), metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    folder, steps = args.out.expanduser(), all_steps(args.root)
    refuse_used_folder(folder)
    if not steps:
        raise CourseError(f"there are no phase folders in {args.root}")
    stream = b"".join(part for step in steps for part in _commit(step))
    folder.mkdir(parents=True, exist_ok=True)
    for words, text in [
        (["init", "--initial-branch=main"], b""),
        (["fast-import", "--date-format=now"], stream),
        (["reset", "--hard"], b""),
    ]:
        result = subprocess.run(["git", *words], cwd=folder, input=text, capture_output=True)
        if result.returncode:
            complaint = result.stderr.decode(errors="replace").partition("\n")[0]
            raise CourseError(f"git {words[0]}: {complaint}")
    print(f"Wrote {len(steps)} commits to {folder}. In it, try: git show {steps[-1].name}")
    return 0


def _commit(step: Step) -> Iterator[bytes]:
    """In the language of `git fast-import`, which needs no identity and runs no hooks."""
    yield b"commit refs/heads/main\ncommitter stepllm <> now\n"
    yield _data(f"{step.title}\n\n{textwrap.fill(step.chapter.look_for, 72)}\n".encode())
    yield b"deleteall\n"
    for name, content in (SETTINGS | standalone(step.files())).items():
        yield f"M 644 inline {name}\n".encode() + _data(content)
    yield f"reset refs/tags/{step.name}\nfrom refs/heads/main\n".encode()


def _data(content: bytes) -> bytes:
    return b"data %d\n%s\n" % (len(content), content)
