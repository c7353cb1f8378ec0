"""`python -m course.selection`: print the phases' test files that `make test` runs.

Most test files are copied forward unchanged, and running nine copies tells us little more than
running the ones at either end. So a file runs on the step that brings it, in the last phase, and
once for any other version that it has on the way. `make test-all` runs every copy.
The exercises' own tests have no copies, and all run.
"""

import re
from pathlib import Path

from .phases import ROOT, all_phases
from .steps import EXERCISES, Files, all_steps

MODULE = re.compile(r"from \.\.stepllm\.([\w.]+) import")

Version = tuple[str | bytes | None, ...]


def versions(files: Files) -> dict[str, Version]:
    """Each test file, together with the engine's modules that it imports by name."""
    found: dict[str, Version] = {}
    for name in filter(lambda name: name.startswith("tests/test_"), files):
        modules = MODULE.findall(files[name].decode("utf-8"))
        paths = [name, *(f"stepllm/{module.replace('.', '/')}.py" for module in modules)]
        found[name] = name, *map(files.get, paths)
    return found


def selected(root: Path = ROOT) -> list[str]:
    *earlier, last = all_steps(root)
    in_last = versions(last.files())
    covered, chosen = set(in_last.values()), []
    for step in earlier:
        before = step.before()
        for name, version in versions(step.files()).items():
            is_new = name not in before
            if step.is_last and (is_new or version not in covered):
                chosen.append(f"{step.phase.name}/{name}")
            if step.is_last or is_new:  # tests/test_steps.py runs a new file on any other step
                covered.add(version)
    folders = [f"{phase.name}/{EXERCISES}" for phase in all_phases(root)]
    exercises = [folder for folder in folders if (root / folder).is_dir()]
    return chosen + [f"{last.phase.name}/{name}" for name in in_last] + exercises


if __name__ == "__main__":
    print(*selected())
