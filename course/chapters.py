"""Read a phase's chapters.toml, and work out which chapters a definition belongs to."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import CourseError
from .definitions import HEADER
from .phases import Phase


@dataclass(frozen=True)
class Chapter:
    name: str
    title: str
    definitions: tuple[str, ...]  # its claims: "folder/", "file.py" or "file.py::Class.method"

    @property
    def test_file(self) -> str:
        return f"test_{self.name}.py"


def read_table(phase: Phase) -> dict[str, Any]:
    """The whole of chapters.toml, with the keys that this module does not interpret."""
    try:
        return tomllib.loads((phase.path / "chapters.toml").read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise CourseError(f"{phase.name} has no chapters.toml") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise CourseError(f"{phase.name}/chapters.toml: {error}") from error


def read_chapters(phase: Phase) -> list[Chapter]:
    where = f"{phase.name}/chapters.toml"
    entries = read_table(phase).get("chapter")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CourseError(f"{where}: expected one or more [[chapter]] tables")
    chapters: list[Chapter] = []
    for position, entry in enumerate(entries, start=1):
        name, title = entry.get("name"), entry.get("title")
        if not isinstance(name, str) or not isinstance(title, str):
            raise CourseError(f"{where}: chapter {position} needs a `name` and a `title`")
        if any(chapter.name == name for chapter in chapters):
            raise CourseError(f"{where}: two chapters are named {name!r}")
        claims = _strings(entry.get("definitions"), f"{where}: `definitions` of {name!r}")
        chapters.append(Chapter(name, title, claims))
    return chapters


def read_dropped_tests(phase: Phase) -> set[str]:
    """The previous phase's test files that this one does without, relative to tests/."""
    names = read_table(phase).get("dropped_tests", [])
    what = f"{phase.name}/chapters.toml: `dropped_tests`"
    return {name.removeprefix("tests/") for name in _strings(names, what)}


def find_chapter(phase: Phase, name: str) -> Chapter:
    chapters = {chapter.name: chapter for chapter in read_chapters(phase)}
    if name not in chapters:
        raise CourseError(f"{phase.name} has no chapter {name!r}: it has {', '.join(chapters)}")
    return chapters[name]


def covers(claim: str, file: str, name: str) -> bool:
    """Whether the definition `name` of `file` lies within `claim`."""
    path, _, scope = claim.partition("::")
    if scope:
        return path == file and scope in (name, name.partition(".")[0])
    return path == file or file.startswith(path.rstrip("/") + "/")


def owners(chapters: Sequence[Chapter], file: str, name: str) -> list[Chapter]:
    """The chapters with the most specific claim on a definition."""
    claims = {claim for chapter in chapters for claim in chapter.definitions}
    covering = [claim for claim in claims if covers(claim, file, name)]
    # Claims that cover one definition are prefixes of each other: the longest is the narrowest.
    winners = {max(covering, key=len)} if covering else set()
    if name == HEADER:
        winners |= {claim for claim in claims if claim.startswith(f"{file}::")}
    return [chapter for chapter in chapters if winners.intersection(chapter.definitions)]


def _strings(value: object, what: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise CourseError(f"{what} must be a list of strings")
    return tuple(value)
