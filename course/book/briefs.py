"""What a reader wants to know before a chapter: its `[chapter.brief]` in chapters.toml."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .. import CourseError
from ..chapters import read_table
from ..phases import Phase
from .lessons import Cell, Lesson, title_of

NUMBER = r"(?<![\d.])(\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)"


@dataclass(frozen=True)
class Brief:
    unit: Phase
    name: str
    title: str  # the lesson's heading
    part: str  # its place in the picture of the engine
    minutes: int
    needs: list[str]  # other chapters, whose own needs go without saying
    problem: str
    gain: str

    @property
    def page(self) -> str:
        return f"{self.unit.name}/{self.name}"


def read_briefs(lessons: dict[Phase, Lesson]) -> dict[str, Brief]:
    """By the chapter's name, in the order of the course."""
    briefs: dict[str, Brief] = {}
    for unit, lesson in lessons.items():
        entries = {entry["name"]: entry.get("brief", {}) for entry in read_table(unit)["chapter"]}
        for name, cells in lesson.chapters.items():
            entry = entries[name]
            try:
                gain = with_figures(entry["gain"], cells)
                briefs[name] = Brief(unit, name, title_of(cells), **entry | {"gain": gain})
            except (KeyError, TypeError):
                raise CourseError(
                    f"{unit.name}/chapters.toml: {name} needs a [chapter.brief] with `part`, "
                    "`minutes`, `needs`, `problem` and `gain`"
                ) from None
    for brief in briefs.values():
        if unknown := set(brief.needs) - set(briefs):
            raise CourseError(f"{brief.name} needs {min(unknown)}, which no lesson teaches")
    return briefs


def with_figures(gain: str, cells: list[Cell]) -> str:
    """Replace each `{quotation}` by the number at its `#`, in the first line of output that has it.

    A `*` stands for any text, and `{quotation@2}` takes the second such line. So the figures
    change with the lesson, and none is typed twice.
    """

    def figure(braces: re.Match[str]) -> str:
        pattern = re.escape(braces[1]).replace(r"\#", NUMBER).replace(r"\*", ".*?")
        found = [match[1] for line in printed(cells) if (match := re.search(pattern, line))]
        if len(found) < (place := int(braces[2] or 1)):
            raise CourseError(f"the gain of {title_of(cells)!r} quotes {braces[0]}: no such output")
        number = found[place - 1]
        return f"{int(number):,}" if number.isdigit() else number

    return re.sub(r"\{([^{}]*#[^{}@]*)(?:@(\d))?\}", figure, " ".join(gain.split()))


def printed(cells: list[Cell]) -> Iterator[str]:
    """The saved lines, with single spaces. A figure speaks through its alt text."""
    for output in (output for cell in cells for output in cell.get("outputs", [])):
        alt = output.get("metadata", {}).get("image/png", {}).get("alt", "")
        for line in "".join(output.get("text", alt)).splitlines():
            yield " ".join(line.split())
