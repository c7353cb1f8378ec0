"""Which engine is the submission, when a student hands in more than one copy of it?

The one with work in it. Where that does not settle it, we refuse: a guess could be a silent zero.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from .. import CourseError


@dataclass(frozen=True)
class Copy:
    folder: PurePosixPath
    manifest: PurePosixPath  # the nearest one above it

    @property
    def is_beside_manifest(self) -> bool:
        return self.folder.parent == self.manifest.parent

    @property
    def is_as_set(self) -> bool:
        return self.folder == self.manifest.parent / "stepllm"

    def __str__(self) -> str:
        return f"{self.folder}/"


def find_copies(names: Collection[PurePosixPath], manifest_name: str) -> list[Copy]:
    """The shallowest comes first. A renamed one is known by its name or by its bundled model."""
    copies = []
    for folder in {parent for name in names for parent in name.parents if parent.name}:
        manifests = [p / manifest_name for p in folder.parents if p / manifest_name in names]
        if not manifests:
            continue
        copy = Copy(folder, manifests[0])
        is_alike = "stepllm" in re.split(r"\W", folder.name) or folder / "tiny/config.json" in names
        if copy.is_as_set or (is_alike and folder / "__init__.py" in names):
            copies.append(copy)
    return sorted(copies, key=lambda copy: (len(copy.folder.parts), not copy.is_as_set, str(copy)))


def choose(
    copies: Sequence[Copy],
    has_work: Callable[[Copy], bool],
    read: Callable[[Copy], dict[str, bytes]],
) -> tuple[Copy, list[str]]:
    """The copy to grade, and a note on the choice if there was one to make."""
    if len(copies) == 1:
        (only,) = copies
        return only, [] if only.is_as_set else [f"graded {only}, the only copy of the engine"]
    # An engine far from any manifest may be a clone of the course, so it is the last resort.
    worked = [copy for copy in copies if copy.is_beside_manifest and has_work(copy)]
    worked = worked or [copy for copy in copies if not copy.is_beside_manifest and has_work(copy)]
    if not worked:
        return copies[0], [f"none of these copies has any work in it: {_list(copies)}"]
    first, *rest = worked
    if any(_code(read(copy)) != _code(read(first)) for copy in rest):
        raise CourseError(
            f"this holds several submissions with different work in them ({_list(worked)}): "
            "hand in only the one that counts, or name each to the grader"
        )
    others = _list([copy for copy in copies if copy != first])
    return first, [f"graded {first}, which has the work in it, and not {others}"]


def _code(engine: dict[str, bytes]) -> dict[str, list[bytes]]:
    return {name: text.splitlines() for name, text in engine.items() if name.endswith(".py")}


def _list(copies: Sequence[Copy]) -> str:
    return ", ".join(map(str, copies))
