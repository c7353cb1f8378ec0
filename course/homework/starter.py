"""The files of a student's folder. They are made from the reference, so they cannot drift."""

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import CourseError
from ..checkout import standalone
from ..git import git
from ..phases import ROOT, Phase, read_files
from ..requirements import used_by
from .handout import answers_sheet, exercise_handout, hunt_handout
from .source import digest, members, replace_in, stub
from .tasks import (
    HUNTS,
    Exercise,
    Hunt,
    Task,
    find_hunt,
    read_exercises,
    read_questions,
    read_tasks,
)

FORMAT_VERSION = 2  # 1 had neither `track` nor `release`, and only numbers for `phase`
MANIFEST = "homework.json"
INSTALLER = "scripts/install.py"
IGNORED = "__pycache__/\n.hypothesis/\n.pytest_cache/\n.venv/\n"


def read_sources(folder: Path) -> dict[str, bytes]:
    """Like `read_files`, with the same line ends whatever git did to the checkout."""
    return {
        name: content.replace(b"\r\n", b"\n") if name.endswith(".py") else content
        for name, content in read_files(folder).items()
    }


def checks(phase: Phase) -> dict[str, bytes]:
    """The tests, and what pytest needs to find the engine beside them."""
    return standalone({f"tests/{name}": text for name, text in read_sources(phase.tests).items()})


def unsolved(reference: Mapping[str, bytes], tasks: Sequence[Task]) -> dict[str, bytes]:
    """The engine with these exercises stubbed out, or this bug planted."""
    engine = dict(reference)
    for task in tasks:
        for target in task.targets:
            file = target.partition("::")[0]
            if file not in engine:
                raise CourseError(f"{task.name} names stepllm/{file}, which does not exist")
            if isinstance(task, Exercise):
                engine[file] = stub(engine[file], target, task.stubs[target], task.name)
            elif isinstance(task, Hunt):
                engine[file] = replace_in(engine[file], target, task.old, task.new)
                engine = _reworded(engine, task)
    return engine


def _reworded(engine: dict[str, bytes], hunt: Hunt) -> dict[str, bytes]:
    for old, new in hunt.reword.items():
        files = [file for file in engine if file.endswith(".py") and old.encode() in engine[file]]
        if not files:
            raise CourseError(f"hunt {hunt.name} rewords {old!r}, which the engine does not say")
        engine |= {file: engine[file].replace(old.encode(), new.encode()) for file in files}
    return engine


def scripts(phase: Phase, hunt: str | None, seed: int) -> dict[str, bytes]:
    """What shows a hunt's symptom, or else what the written questions measure with."""
    if hunt:
        return {"symptom.py": find_hunt(phase, hunt).show.encode()}
    questions = enumerate(read_questions(phase, seed), start=1)
    return {f"questions/q{n}.py": q.script.encode() for n, q in questions if q.script}


def definitions(engine: Mapping[str, bytes]) -> dict[str, ast.stmt]:
    return {
        f"{file}::{name}": node
        for file, source in engine.items()
        if file.endswith(".py")
        for name, node in members(ast.parse(source).body).items()
    }


def fingerprints(engine: Mapping[str, bytes]) -> dict[str, str]:
    """By these the grader knows the release, and tells a student's edits from what was given."""
    return {key: digest(node) for key, node in definitions(engine).items()}


def release_of(phase: Phase) -> str | None:
    """The commit that hands out this very folder, if there is one."""
    parts = f"{phase.name}/stepllm", f"{phase.name}/chapters.toml", f"{HUNTS}/{phase.table_name}"
    if git("status", "--porcelain", "--", *parts) != b"":
        return None
    return (git("rev-parse", "HEAD") or b"").decode().strip() or None


def starter(phase: Phase, hunt: str | None = None, seed: int = 0) -> dict[str, bytes]:
    """The content of every file in the folder, by relative path."""
    tasks, reference = read_tasks(phase, hunt), read_sources(phase.engine)
    engine = unsolved(reference, tasks)
    manifest = {
        "format_version": FORMAT_VERSION,
        "release": release_of(phase),
        "phase": phase.key,
        "track": phase.track,
        "hunt": hunt,
        "tasks": {task.name: [] if hunt else task.targets for task in tasks},  # a hunt's is secret
        "handed_out": fingerprints(engine),
    }
    files = {f"stepllm/{name}": content for name, content in engine.items()} | checks(phase)
    files |= scripts(phase, hunt, seed)
    code = [content.decode() for name, content in files.items() if name.endswith(".py")]
    texts = {
        MANIFEST: json.dumps(manifest, indent=1) + "\n",
        "requirements.txt": "".join(f"{line}\n" for line in used_by(code, phase.path.parent)),
        INSTALLER: (ROOT / INSTALLER).read_text(encoding="utf-8"),
        ".gitignore": IGNORED,
    }
    if hunt:
        texts["README.md"] = hunt_handout(phase, find_hunt(phase, hunt))
    else:
        texts["README.md"] = exercise_handout(phase, read_exercises(phase))
        texts["ANSWERS.md"] = answers_sheet(phase, seed)
    return files | {name: text.encode() for name, text in texts.items()}
