"""`python -m course.selection`: print the phases' test files that `make test` runs.

Most test files are copied forward unchanged, and running ten copies tells us little more than
running the ones at either end. So a file runs in the phase that brings it, in the electives, and
once for any other version that it has on the way. `make test-all` runs every copy, on every step.
The exercises' own tests have no copies, and all run.
"""

import re
from pathlib import Path

from .phases import ROOT, all_phases
from .steps import EXERCISES, Files, stored_in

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
    """From the last folder to the first, so that the workers finish on quick files."""
    phases = all_phases(root)
    found = {phase: versions(stored_in(phase.path)) for phase in phases}
    chosen = {phases[-1]: list(found[phases[-1]])}
    for phase, before in zip(phases[:-1], [{}, *found.values()], strict=False):
        chosen[phase] = [name for name in found[phase] if name not in before]
    covered = {found[phase][name] for phase in phases for name in chosen[phase]}
    paths = []
    for phase in reversed(phases):
        chosen[phase] += [name for name, version in found[phase].items() if version not in covered]
        covered.update(found[phase].values())
        chosen[phase] += [EXERCISES] if (phase.path / EXERCISES).is_dir() else []
        paths += [f"{phase.name}/{name}" for name in chosen[phase]]
    return paths


if __name__ == "__main__":
    print(*selected())
