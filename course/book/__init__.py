"""`python -m course book`: the saved lessons and docs/ as a static site.

Nothing is executed: `pages` cuts the course's own files into sources for Sphinx, in a temporary
folder. The site replaces the one before only if it is free of faults.
"""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from .. import CourseError
from ..phases import ROOT, refuse_used_folder, write_files

MARK = ".stepllm-book"  # lists an earlier build's files, which alone may be replaced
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
        replace_site(args.out, site)
    print(f"The book is at {(args.out / 'index.html').resolve().as_uri()}")
    return 0


def replace_site(out: Path, site: Path) -> None:
    """Whatever else has been put in the folder, such as `.git` or `CNAME`, stays."""
    paths = sorted(path for path in site.rglob("*") if path.is_file())
    files = {path.relative_to(site).as_posix(): path.read_bytes() for path in paths}
    earlier = (out / MARK).read_text("utf-8").splitlines() if (out / MARK).exists() else []
    # An empty mark is from a build that kept no list.
    if earlier and (taken := [n for n in files if n not in earlier and (out / n).exists()]):
        raise CourseError(f"{out / taken[0]} is not the book's, and would be lost: move it away")
    for name in earlier:
        (out / name).unlink(missing_ok=True)
    write_files(out, {MARK: "\n".join(files).encode()} | files)
