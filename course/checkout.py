"""`python -m course checkout 5 --chapter paging --out DIR`: write one step as a folder."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from .phases import PHASE_HELP, ROOT, find_phase, refuse_used_folder, write_files
from .steps import Files, find_step

PYTEST_INI = b"[pytest]\ntestpaths = tests\npythonpath = .\n"
ENGINE_IMPORT = re.compile(rb"from (\.+|\{\w+\})\.stepllm")  # the second in a subprocess's script
NOT_ENGINE = re.compile(rb"^\s*from \.\.(?!stepllm\b| import stepllm\b)", re.MULTILINE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("phase", help=PHASE_HELP)
    parser.add_argument("--chapter", help="(default: the phase's last)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds the phases")


def run(args: argparse.Namespace) -> int:
    step = find_step(find_phase(args.phase, args.root), args.chapter, "checkout")
    folder = (args.out or Path(f"step{step.name}")).expanduser()
    refuse_used_folder(folder)
    write_files(folder, standalone(step.files()))
    print(f"Wrote {folder}. In it, try: pytest tests/{step.chapter.test_file}")
    return 0


def standalone(files: Mapping[str, bytes]) -> Files:
    """The tests import `stepllm` by name, since a folder called "hw 4" cannot be a package.

    Tests of the scripts beside the engine are left out, as those scripts are.
    """
    result = {"pytest.ini": PYTEST_INI}
    for name, content in files.items():
        if not name.startswith("tests/"):
            result[name] = content
        elif not (name.startswith("tests/test_") and NOT_ENGINE.search(content)):
            content = content.replace(b"from .. import stepllm", b"import stepllm")
            result[name] = ENGINE_IMPORT.sub(b"from stepllm", content)
    return result
