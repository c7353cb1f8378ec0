"""The rules that keep nine copies of one engine in step. Each check yields what it finds wrong."""

import ast
import re
from collections.abc import Iterator

from .changes import changed_files
from .chapters import covers, owners, read_chapters, read_dropped_tests
from .definitions import HEADER
from .phases import Phase, is_binary, read_files

NOT_FOR_THE_ENGINE = {"transformers", "openai", "stepllm"}  # It imports itself relatively.
PHASE_MENTION = re.compile(r"\bphases?[ _-]?\d|\b(?:this|next|previous|later|earlier) phase", re.I)


def find_problems(phase: Phase) -> list[str]:
    return [*_check_claims(phase), *_check_tests(phase), *_check_isolation(phase)]


def _check_claims(phase: Phase) -> Iterator[str]:
    chapters = read_chapters(phase)
    changed: list[tuple[str, str]] = []
    for file in changed_files(phase):
        definitions = file.definitions()
        if not definitions:
            yield f"{file.path} changes no definition, so it must be byte-identical to the last"
        changed += [(file.path, change.name) for change in definitions]

    unclaimed = [(file, name) for file, name in changed if not owners(chapters, file, name)]
    # Claiming any definition claims the header too, so a bare file is listed only as a last resort.
    named = {file for file, name in unclaimed if name != HEADER}
    claims = [f"{f}::{name}" if name else f for f, name in unclaimed if name or f not in named]
    if claims:
        yield (
            "no chapter claims these changes. Carry them forward from the previous phase, or "
            f"paste them into {phase.name}/chapters.toml:"
            + "".join(f'\n    "{claim}",' for claim in claims)
        )
    for chapter in chapters:
        for claim in chapter.definitions:
            if not any(covers(claim, file, name) for file, name in changed):
                yield f'chapter {chapter.name} has a stale claim: nothing changes in "{claim}"'


def _check_tests(phase: Phase) -> Iterator[str]:
    present = read_files(phase.tests).keys()
    for chapter in read_chapters(phase):
        if chapter.test_file not in present:
            yield f"chapter {chapter.name} has no tests/{chapter.test_file}"
    previous = phase.previous()
    missing = read_files(previous.tests).keys() - present if previous else set()
    dropped = read_dropped_tests(phase)
    for name in sorted(missing - dropped):
        yield f"tests/{name} is lost: copy it from the previous phase, or list it in dropped_tests"
    for name in sorted(dropped - missing):
        yield f"dropped_tests lists {name}, which this phase does not drop"


def _check_isolation(phase: Phase) -> Iterator[str]:
    for path in sorted(phase.path.rglob("*")):
        if path.is_symlink():
            yield f"{path.relative_to(phase.path).as_posix()} is a symlink"
    for file, content in read_files(phase.path).items():
        if is_binary(content):
            continue
        text = content.decode("utf-8")
        if file.startswith("stepllm/") and (mention := PHASE_MENTION.search(text)):
            line = text.count("\n", 0, mention.start()) + 1
            yield f"{file}:{line} mentions a phase"
        if file.endswith(".py"):
            yield from _check_imports(phase, file, ast.parse(text, str(phase.path / file)))


def _check_imports(phase: Phase, file: str, module: ast.Module) -> Iterator[str]:
    in_engine = file.startswith("stepllm/")
    # How many leading dots stay inside the engine, or inside the phase for any other file.
    max_level = file.count("/") + (not in_engine)
    for node in ast.walk(module):
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom(level=0):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.ImportFrom() if node.level > max_level:
                yield f"{file}:{node.lineno} imports from outside its package"
                continue
            case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
                names = ["sys.path"]
            case _:
                continue
        for name in names:
            package = name.partition(".")[0]
            if name == "sys.path":
                yield f"{file}:{node.lineno} touches sys.path"
            elif re.fullmatch(r"course|phase\d+_\w+", package) or (
                in_engine and package in NOT_FOR_THE_ENGINE
            ):
                yield f"{file}:{node.lineno} imports {package}"
