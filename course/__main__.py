"""`python -m course COMMAND`.

A command is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is
imported, so reading a diff does not wait for torch to load.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

COMMANDS = {
    "ladder": "run one workload through every phase",
    "diff": "show what a phase, or one chapter of it, changes",
    "checkout": "write the engine and tests of one chapter's step",
    "history": "make a git repository with a commit for each chapter",
    "book": "build the lessons and docs/ into a static site",
    "carry": "merge the edits made in one phase into all later steps",
    "race": "run the full engine beside its peers",
    "host": "time the engine's own work in a step",
    "masks": "time what a JSON schema costs the full engine",
    "homework": "write a student's copy of a phase or a track",
    "grade": "score a student's copy",
    "mutants": "find the wrong answers that an exercise's tests let through",
    "capstone": "write a student's copy of the final project",
    "leaderboard": "rank a class's capstones",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe would get an old code page, and a patch would get other line ends.
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    words = list(sys.argv[1:] if argv is None else argv)
    chooser = _Parser(
        prog="python -m course",
        epilog="commands:\n" + "\n".join(f"  {name:13}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = chooser.parse_args(words[:1]).command

    command = importlib.import_module(f".{name}", __package__)
    parser = _Parser(prog=f"{chooser.prog} {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    try:
        status: int = command.run(parser.parse_intermixed_args(words[1:]))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader quit the pager. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


if __name__ == "__main__":
    sys.exit(main())
