"""`python -m course book`: the saved lessons and docs/ as a static site.

Nothing is executed, and no text is kept here: `pages` cuts the course's own files into sources for
Sphinx, in a temporary folder. The site replaces the one before only if it is free of faults.
"""

import argparse
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from .. import CourseError
from ..phases import ROOT, refuse_used_folder, write_files

MARK = ".stepllm-book"  # tells an earlier build, which may be replaced, from somebody's own folder
TOOLS = "sphinx", "myst_nb", "sphinx_book_theme", "math_core", "ziamath"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build" / "book", help="the site's folder"
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in TOOLS if not find_spec(name)]:
        raise CourseError(f"the book needs {missing[0]}: pip install -r requirements-book.txt")
    from .check import find_faults
    from .pages import sources
    from .site import build

    if not (args.out / MARK).exists():
        refuse_used_folder(args.out)
    with tempfile.TemporaryDirectory() as scratch:
        source, site = Path(scratch, "source"), Path(scratch, "site")
        write_files(source, sources(args.root.resolve()))
        if not build(source, site):
            raise CourseError("Sphinx gave the warnings above, so the book was not written")
        if faults := list(find_faults(site)):
            print(*faults, sep="\n", file=sys.stderr)
            raise CourseError("the book has the faults above, so it was not written")
        (site / MARK).touch()
        if args.out.exists():
            shutil.rmtree(args.out.resolve())
        shutil.copytree(site, args.out.resolve())
    print(f"The book is at {(args.out / 'index.html').resolve().as_uri()}")
    return 0
