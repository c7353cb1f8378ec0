"""What a reader wants to know before a chapter: its `[chapter.brief]` in chapters.toml."""

import re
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
    """Replace each `{quotation}` by the number at its `#` in the cells' saved outputs.

    A `*` stands for any text. So the figures change with the lesson, and none is typed twice.
    """
    shown = " ".join(printed(cells).split())

    def figure(braces: re.Match[str]) -> str:
        pattern = re.escape(braces[1]).replace(r"\#", NUMBER)
        if found := re.search(re.sub(r"(\\ )?\\\*(\\ )?", ".*?", pattern), shown):
            return found[1]
        raise CourseError(f"no output of {title_of(cells)!r} has {braces[0]}, which its gain quotes")

    return re.sub(r"\{([^{}]*#[^{}]*)\}", figure, " ".join(gain.split()))


def printed(cells: list[Cell]) -> str:
    """A figure speaks through its alt text."""
    texts = []
    for output in (output for cell in cells for output in cell.get("outputs", [])):
        texts.append("".join(output.get("text", "")))
        texts.append(output.get("metadata", {}).get("image/png", {}).get("alt", ""))
    return " ".join(texts)
