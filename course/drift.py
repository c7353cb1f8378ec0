"""The rules that keep the copies of one engine together. Each check yields what it finds wrong."""

import ast
import re
from collections.abc import Iterator

from .changes import changed_files, compare, count_lines, engine_changes
from .chapters import read_tracks
from .layout import imports, layout_problems
from .phases import ELECTIVES, Phase, is_binary, read_files
from .steps import Step, steps_of, stored_in

MAX_ADDED_LINES = 600
MAX_ADDED_BY_PHASE = {"6": 1100, "7": 1700, "8": 1500}  # so that its diff shows one idea
MAX_ENGINE_LINES = 6000  # of Python, in any phase but the electives
NOT_FOR_THE_ENGINE = {"transformers", "openai", "stepllm"}  # It imports itself relatively.
PHASE_MENTION = re.compile(r"\bphases?[ _-]?\d|\b(?:this|next|previous|later|earlier) phase", re.I)


def find_problems(phase: Phase) -> list[str]:
    steps = steps_of(phase)
    problems = [
        f"chapter {step.chapter.name}: {problem}"
        for step in steps
        for problem in [*_check_step(step), *layout_problems(step.files())]
    ]
    return [*problems, *_check_stored(phase, steps), *_check_isolation(phase), *_check_size(phase)]


def _check_size(phase: Phase) -> Iterator[str]:
    """What does not fit in a phase belongs in the electives."""
    if phase.name == ELECTIVES:
        return
    limit = MAX_ADDED_BY_PHASE.get(phase.key)
    if limit and (added := count_lines(changed_files(phase))[0]) > limit:
        yield f"the phase adds {added} lines, and its limit is {limit}"
    code = {file: text for file, text in read_files(phase.path).items() if file.endswith(".py")}
    lines = sum(text.count(b"\n") for file, text in code.items() if file.startswith("stepllm/"))
    if lines > MAX_ENGINE_LINES:
        yield f"the engine has {lines} lines of Python, and the limit is {MAX_ENGINE_LINES}"
    for file, text in code.items():
        if any(name.partition(".")[0] == "numba" for name in imports(file, text)):
            yield f"{file} imports numba, but only the electives compile kernels for a CPU"


def _check_step(step: Step) -> Iterator[str]:
    files, chapter = step.files(), step.chapter
    changed = [file.path for file in compare(step.before(), files)]
    # Only the last step can have these, since the others are made from their lists.
    for path in changed:
        if not step.lists(path):
            yield f"{path} differs from the step before: carry it forward, or list it in `files`"
    for place, entry in enumerate(chapter.files):
        if place not in map(chapter.place_of, changed):
            yield f"it lists {entry}, which is the same in the step before"
    tracks = [""] if chapter.plumbing else list(read_tracks(step.phase)) or [""]
    if chapter.track not in tracks:
        yield f"its track is {chapter.track!r}, and must be one of {tracks}"
    if f"tests/{chapter.test_file}" not in changed or f"tests/{chapter.test_file}" not in files:
        yield f"it does not bring tests/{chapter.test_file}"
    if (added := count_lines(engine_changes([step]))[0]) > MAX_ADDED_LINES:
        yield f"it adds {added} lines, and the limit is {MAX_ADDED_LINES}: cut it in two"


def _check_stored(phase: Phase, steps: list[Step]) -> Iterator[str]:
    needed = {
        f"{step.chapter.name}/{path}"
        for number, step in enumerate(steps[:-1], start=1)
        for path in stored_in(step.folder)
        if step.lists(path) and any(later.lists(path) for later in steps[number:])
    }
    for path in sorted(read_files(phase.path / "chapters").keys() - needed):
        yield f"chapters/{path} is stored, so its chapter and a later one must both list it"


def _check_isolation(phase: Phase) -> Iterator[str]:
    for path in sorted(phase.path.rglob("*")):
        if path.is_symlink():
            yield f"{path.relative_to(phase.path).as_posix()} is a symlink"
    for stored, content in read_files(phase.path).items():
        file = re.sub(r"^chapters/\w+/", "", stored)
        if is_binary(content):
            continue
        text = content.decode("utf-8")
        if file.startswith("stepllm/") and (mention := PHASE_MENTION.search(text)):
            line = text.count("\n", 0, mention.start()) + 1
            yield f"{stored}:{line} mentions a phase"
        if file.endswith(".py"):
            for problem in _check_imports(file, ast.parse(text, str(phase.path / stored))):
                yield f"{stored}:{problem}"


def _check_imports(file: str, module: ast.Module) -> Iterator[str]:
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
                yield f"{node.lineno} imports from outside its package"
                continue
            case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
                names = ["sys.path"]
            case _:
                continue
        for name in names:
            package = name.partition(".")[0]
            if name == "sys.path":
                yield f"{node.lineno} touches sys.path"
            elif re.fullmatch(r"course|electives|phase\d+_\w+", package) or (
                in_engine and package in NOT_FOR_THE_ENGINE
            ):
                yield f"{node.lineno} imports {package}"
