"""Read a phase's chapters.toml."""

import tomllib
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from . import CourseError
from .phases import ROOT, Phase, all_phases

parse = cache(tomllib.loads)  # putting one step together asks for the same table many times


@dataclass(frozen=True)
class Chapter:
    name: str
    title: str
    look_for: str  # two or three sentences, which open its diff
    files: tuple[str, ...]  # what it adds, edits or deletes, in reading order; a folder ends in "/"
    plumbing: bool = False  # it teaches no idea, so it has no lesson section and no exercise
    track: str = ""  # in the electives, the one whose lesson teaches it

    @property
    def test_file(self) -> str:
        return f"test_{self.name}.py"

    @cached_property
    def folders(self) -> tuple[str, ...]:
        return tuple(entry for entry in self.files if entry.endswith("/"))

    def place_of(self, file: str) -> int | None:
        """Where a file, such as "stepllm/engine.py", comes in the list."""
        for place, entry in enumerate(self.files):
            if file == entry or (entry.endswith("/") and file.startswith(entry)):
                return place
        return None


@dataclass(frozen=True)
class Track:
    name: str
    title: str
    extension: str


def read_table(phase: Phase) -> dict[str, Any]:
    """The whole of chapters.toml, with the keys that this module does not interpret."""
    try:
        return parse((phase.path / "chapters.toml").read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise CourseError(f"{phase.name} has no chapters.toml") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise CourseError(f"{phase.name}/chapters.toml: {error}") from error


def read_chapters(phase: Phase) -> list[Chapter]:
    where = f"{phase.name}/chapters.toml"
    entries = read_table(phase).get("chapter")
    if not entries or not isinstance(entries, list):
        raise CourseError(f"{where}: expected one or more [[chapter]] tables")
    chapters: list[Chapter] = []
    for position, entry in enumerate(entries, start=1):
        match entry:
            case {"name": str(name), "title": str(title), "look_for": str(text), "files": [*files]}:
                if any(chapter.name == name for chapter in chapters):
                    raise CourseError(f"{where}: two chapters are named {name!r}")
                text, plumbing = " ".join(text.split()), bool(entry.get("plumbing"))
                listed, track = tuple(map(str, files)), str(entry.get("track", ""))
                chapters.append(Chapter(name, title, text, listed, plumbing, track))
            case _:
                raise CourseError(
                    f"{where}: chapter {position} needs a `name`, a `title`, a `look_for` "
                    "and a list of `files`"
                )
    return chapters


def taught_in(phase: Phase) -> list[Chapter]:
    """The chapters that a phase's lesson, or a track's, has a section for."""
    return [c for c in read_chapters(phase) if not c.plumbing and c.track == phase.track]


def read_tracks(phase: Phase) -> dict[str, Track]:
    try:
        return {entry["name"]: Track(**entry) for entry in read_table(phase).get("track", [])}
    except (KeyError, TypeError):
        raise CourseError(
            f"{phase.name}/chapters.toml: a [[track]] has a `name`, a `title` and an `extension`"
        ) from None


def units_of(phase: Phase) -> list[Phase]:
    """A unit has one lesson and one homework: it is a phase, or one track of the electives."""
    return [replace(phase, track=name) for name in read_tracks(phase)] or [phase]


def all_units(root: Path = ROOT) -> list[Phase]:
    return [unit for phase in all_phases(root) for unit in units_of(phase)]


def find_unit(phase: Phase, track: str | None) -> Phase:
    units = {unit.track: unit for unit in units_of(phase)}
    if (track or "") in units:
        return units[track or ""]
    if "" in units:
        raise CourseError(f"{phase.title} has no tracks: leave out --track")
    problem = f"has no track {track!r}" if track else "is set one track at a time"
    raise CourseError(f"{phase.title} {problem}: give --track with one of {', '.join(units)}")
