"""`python -m course capstone --out DIR`: write the final project's folder."""

import argparse
from pathlib import Path

from ..phases import refuse_used_folder, write_files
from .starter import starter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    folder = (args.out or Path("capstone")).expanduser()
    refuse_used_folder(folder)
    write_files(folder, starter())
    print(f"Wrote {folder}. Start with {folder / 'README.md'}")
    return 0
