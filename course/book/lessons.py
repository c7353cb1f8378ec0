"""Cut a saved lesson at its `## ` headings, and make its outputs ready for the book."""

import json
import re
from dataclasses import dataclass
from typing import Any

from markdown_it import MarkdownIt

from .. import CourseError
from ..chapters import taught_in
from ..phases import Phase

Cell = dict[str, Any]
TRACE = "application/vnd.stepllm.trace+json"  # a recorded run, which a lesson saves beside a still
CLOSING = "Check yourself"
SHOWS_CODE = re.compile(r"source\([\w\s.,]*\)|(excerpt\(.*\)\n?)+")


@dataclass(frozen=True)
class Lesson:
    opening: list[Cell]
    chapters: dict[str, list[Cell]]  # by the chapter's name
    closing: list[Cell]


def markdown(text: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": text}


def title_of(cells: list[Cell]) -> str:
    return str(cells[0]["source"].partition("\n")[0].lstrip("# "))


def file_of(phase: Phase) -> str:
    return phase.lesson.relative_to(phase.path.parent).as_posix()


def opening_page(unit: Phase) -> str:
    return unit.track or "index"


def read_lesson(phase: Phase) -> Lesson:
    where = file_of(phase)
    try:
        saved = json.loads(phase.lesson.read_bytes())["cells"]
    except (ValueError, KeyError) as error:
        raise CourseError(f"{where} is not a notebook: {error}") from None
    if all(not cell.get("outputs") for cell in saved):
        raise CourseError(f"{where} was saved without its outputs: run `make notebooks`")
    opening, *sections = cut([cell | {"source": "".join(cell["source"])} for cell in saved])
    names, titles = [chapter.name for chapter in taught_in(phase)], list(map(title_of, sections))
    if titles[len(names) : len(names) + 1] != [CLOSING]:
        raise CourseError(
            f"{where} needs a `## ` section for each of its {len(names)} chapters, and then "
            f"`## {CLOSING}`. It has: {', '.join(titles)}"
        )
    first, *rest = sections[len(names) :]
    return Lesson(
        opening=[folded(cell) for cell in opening if "google.colab" not in cell["source"]],
        chapters=dict(zip(names, map(promoted, sections), strict=False)),
        closing=sum(rest, promoted(first)),
    )


def headings(text: str) -> dict[int, str]:
    """Each heading's tag, such as "h2", by its line. A `#` in a block of code is none."""
    tokens = MarkdownIt().parse(text)
    return {t.map[0]: t.tag for t in tokens if t.type == "heading_open" and t.map}


def cut(cells: list[Cell]) -> list[list[Cell]]:
    sections: list[list[Cell]] = [[]]
    for cell in cells:
        if cell["cell_type"] != "markdown":
            sections[-1] += [with_outputs_for_the_book(cell)] if "outputs" in cell else []
            continue
        lines = cell["source"].split("\n")
        starts = [line for line, tag in headings(cell["source"]).items() if tag == "h2"]
        for number, (start, end) in enumerate(zip([0, *starts], [*starts, None], strict=True)):
            if number:
                sections.append([])
            if text := "\n".join(lines[start:end]).strip():
                sections[-1].append(markdown(text))
    return sections


def promoted(cells: list[Cell]) -> list[Cell]:
    """With every heading one level higher, since the section is now a page."""

    def promote(text: str) -> str:
        found = headings(text)
        lines = enumerate(text.split("\n"))
        return "\n".join(re.sub("^#", "", line) if n in found else line for n, line in lines)

    return [markdown(promote(c["source"])) if c["cell_type"] == "markdown" else c for c in cells]


def folded(cell: Cell) -> Cell:
    """A long cell is imports. A short one holds a setting that the text speaks of."""
    if cell["cell_type"] != "code" or cell["source"].count("\n") < 8:
        return cell
    return cell | {"metadata": cell["metadata"] | {"tags": ["hide-input"]}}


def with_outputs_for_the_book(cell: Cell) -> Cell:
    """A recorded run becomes a player. A picture's alt text moves to where MyST-NB looks for it."""
    outputs, alts = [], []
    for output in cell["outputs"]:
        if trace := output.get("data", {}).get(TRACE):
            data = json.dumps(trace, separators=(",", ":")).replace("<", "\\u003c")
            player = f'<div class="replay"><script type="application/json">{data}</script></div>'
            output = output | {"data": {"text/html": player}, "metadata": {}}
        alts.append(output.get("metadata", {}).get("image/png", {}).get("alt"))
        outputs.append(output)
    alt = " ".join(filter(None, alts))
    metadata: dict[str, Any] = {"mystnb": {"image": {"alt": alt}}} if alt else {}
    if SHOWS_CODE.fullmatch(cell["source"]):  # its output says it all
        metadata["tags"] = ["remove-input"]
    plain = {key: value for key, value in cell.items() if key != "id"}
    return plain | {"outputs": outputs, "metadata": metadata}
