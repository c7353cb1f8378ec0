"""The book's sources: a front page, each phase and track with its chapters, README and docs/."""

import json
import re
from html import escape
from pathlib import Path

from ..changes import ChangedFile, count_lines, engine_changes
from ..chapters import all_units, read_tracks, units_of
from ..homework.tasks import Exercise, read_exercises
from ..phases import Phase, all_phases, read_files
from ..steps import Files, Step, steps_of
from .briefs import Brief, read_briefs
from .engine_map import draw_engine
from .front import front_page
from .lessons import Cell, Lesson, file_of, markdown, opening_page, read_lesson, title_of
from .links import Links, find_remote

PLUMBING = "This step is plumbing: it has tests and a diff, but no lesson or exercise."
TRACKS = "These carry the engine on from the last phase. Take the tracks in any order."
NO_TRACK = "These steps teach nothing new about inference. Each has its tests and its diff."
LAST_CHAPTER = "docs/vllm.md"
LONGEST_LINE = 300  # of code. A file with a longer one is data, such as a vocabulary.
LANGUAGE = {"language_info": {"name": "python", "pygments_lexer": "python"}}


def sources(root: Path) -> Files:
    lessons = {phase: read_lesson(phase) for phase in all_units(root)}
    docs = {f"docs/{name}": content for name, content in read_files(root / "docs").items()}
    readme = (root / "README.md").read_text(encoding="utf-8")
    links = Links(root, find_remote(root), page_table(lessons, docs))
    briefs = read_briefs(lessons)

    files = dict(docs)
    # In the order of the README's table, which comes after its other links to them.
    manual = sorted((name for name in docs if name.endswith(".md")), key=readme.rfind)
    for name in manual:
        files[name] = links.rewrite(docs[name].decode("utf-8"), name).encode()
    manual = ["Setting up <readme>", *(name for name in manual if name != LAST_CHAPTER)]
    course = [*(f"{phase.name}/index" for phase in all_phases(root)), LAST_CHAPTER, "chapters"]
    contents = toctree(course, ":hidden:", ":caption: The course")
    contents += toctree(manual, ":hidden:", ":caption: The manual")
    files["index.md"] = (front_page(briefs) + contents).encode()
    files["readme.md"] = links.rewrite(readme, "README.md").encode()
    files["chapters.md"] = chapter_list(root).encode()
    for phase in all_phases(root):
        for name, cells in phase_pages(phase, lessons, briefs, links).items():
            notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": LANGUAGE, "cells": cells}
            files[f"{phase.name}/{name}.ipynb"] = json.dumps(notebook).encode()
    return files


def page_table(lessons: dict[Phase, Lesson], docs: Files) -> dict[str, str]:
    pages = {"README.md": "readme.md"} | {name: name for name in docs if name.endswith(".md")}
    for unit, lesson in lessons.items():
        pages[unit.name] = pages[f"{unit.name}/README.md"] = f"{unit.name}/index.ipynb"
        pages[file_of(unit)] = f"{unit.name}/{opening_page(unit)}.ipynb"
        for name, cells in lesson.chapters.items():
            anchor = title_of(cells).replace(" ", "-")  # as Jupyter makes it
            pages[f"{file_of(unit)}#{anchor}"] = f"{unit.name}/{name}.ipynb"
    return pages


def chapter_list(root: Path) -> str:
    parts = ["# All chapters", "Each with the lines that it adds to the engine, and removes."]
    for phase in all_phases(root):
        rows = ["| Chapter | Subject | Lines |", "|---|---|--:|"]
        for step in steps_of(phase):
            chapter, (added, removed) = step.chapter, count_lines(engine_changes([step]))
            link = f"[`{chapter.name}`]({phase.name}/{chapter.name}.ipynb)"
            kind = "plumbing" if chapter.plumbing else chapter.track
            subject = f"{chapter.title} ({kind})" if kind else chapter.title
            rows.append(f"| {link} | {subject} | +{added:,} −{removed:,} |")
        parts += [f"## {phase.title.capitalize()}", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def phase_pages(
    phase: Phase, lessons: dict[Phase, Lesson], briefs: dict[str, Brief], links: Links
) -> dict[str, list[Cell]]:
    plumbing = [step for step in steps_of(phase) if step.chapter.plumbing]
    pages = {
        step.chapter.name: chapter_page(step, PLUMBING, [markdown(f"# {step.chapter.title}")])
        for step in plumbing
    }
    if tracks := read_tracks(phase):
        contents = toctree([*tracks, "plumbing"], ":maxdepth: 2")
        pages["index"] = [markdown(f"# Electives\n\n{TRACKS}{contents}")]
        pages["plumbing"] = [markdown(f"# Plumbing\n\n{NO_TRACK}{toctree(names_of(plumbing))}")]
    for unit in units_of(phase):
        pages |= lesson_pages(unit, lessons[unit], briefs, links)
    return pages


def names_of(steps: list[Step]) -> list[str]:
    return [step.chapter.name for step in steps]


def lesson_pages(
    unit: Phase, lesson: Lesson, briefs: dict[str, Brief], links: Links
) -> dict[str, list[Cell]]:
    file = file_of(unit)

    def linked(cells: list[Cell]) -> list[Cell]:
        return [
            markdown(links.rewrite(cell["source"], file)) if "outputs" not in cell else cell
            for cell in cells
        ]

    where = f"Open `{file}` after [`make lab`](../readme.md#read-it)."
    if links.remote:
        where += f" [Its source]({links.remote.file(file)}) is online."
        if colab := links.remote.colab(file):
            where += f" You can also [open it in Colab]({colab})."
    steps = [step for step in steps_of(unit) if step.chapter.track == unit.track]
    closing = f"check_{unit.track or 'yourself'}"
    contents = toctree([*names_of(steps), closing], ":maxdepth: 1", ":caption: Chapters")
    pages = {
        opening_page(unit): [*linked(lesson.opening), markdown(f"**Run it.** {where}{contents}")],
        closing: linked(lesson.closing),
    }
    exercises = read_exercises(unit)
    for step in (step for step in steps if not step.chapter.plumbing):
        name = step.chapter.name
        own = [exercise for exercise in exercises if exercise.chapter == name]
        homework = [markdown(exercise_section(unit, own))] if own else []
        brief = brief_section(briefs[name], briefs, where)
        pages[name] = chapter_page(step, brief, [*linked(lesson.chapters[name]), *homework])
    return pages


def brief_section(brief: Brief, briefs: dict[str, Brief], where: str) -> str:
    needs = [f"[{briefs[name].title}](../{briefs[name].page}.ipynb)" for name in brief.needs]
    if brief == next(other for other in briefs.values() if other.unit == brief.unit):
        needs.insert(0, f"[This lesson's opening page]({opening_page(brief.unit)}.ipynb)")
    rows = {
        "Problem": brief.problem,
        "Time": f"About {brief.minutes} minutes.",
        "Needs": ", ".join(needs),
        "Measured": brief.gain,
        "Run it": where,
    }
    terms = "\n\n".join(f"{term}\n: {' '.join(text.split())}" for term, text in rows.items())
    return f"```{{container}} brief\n{terms}\n```"


def chapter_page(step: Step, brief: str, section: list[Cell]) -> list[Cell]:
    first, *rest = section
    heading, _, text = first["source"].partition("\n")
    changes = engine_changes([step])
    diagram = f"```{{container}} no-search\n{draw_engine(step, changes)}\n```"
    words = step.chapter.name.replace("_", ", ")  # the prose may lack them, and search needs them
    keywords = f"```{{eval-rst}}\n.. meta::\n   :keywords: {words}\n```"
    opening = markdown("\n\n".join([heading, brief, diagram, keywords, text]))
    return [opening, *rest, markdown(diff_section(step, changes))]


def exercise_section(phase: Phase, exercises: list[Exercise]) -> str:
    parts = [
        "## Exercises",
        f"`python -m course homework {phase.words} --out DIR` writes the engine with these "
        "functions left for you, and `python -m course grade DIR` scores them.",
    ]
    for exercise in exercises:
        targets = ", ".join(f"`{target}`" for target in exercise.targets)
        parts += [f"### {exercise.title}", exercise.goal]
        parts.append(
            f"Write {targets}. {exercise.points} points, about {exercise.minutes} minutes."
        )
        parts += [fold(f"Hint {number}", hint) for number, hint in enumerate(exercise.hints, 1)]
    return "\n\n".join(parts)


def diff_section(step: Step, changes: list[ChangedFile]) -> str:
    which = f"{step.phase.key} --chapter {step.chapter.name}"
    parts = [
        "## The diff",
        step.chapter.look_for,
        f"```sh\npython -m course diff {which}\npython -m course checkout {which} --out DIR\n```",
    ]
    code = [file for file in changes if not is_data(file)]
    for file in code:
        if patch := "\n".join(file.hunks()):
            added, removed = count_lines([file])
            summary = (
                f"<code>{escape(name_of(file))}</code> <ins>+{added}</ins> <del>−{removed}</del>"
            )
            fence = "```" + max(re.findall("`+", patch), key=len, default="")
            parts.append(fold(summary, f"{fence}diff\n{patch}\n{fence}", file is code[0]))
    if data := [f"`{name_of(file)}`" for file in changes if is_data(file)]:
        parts.append(f"Data, which is not shown: {', '.join(data)}.")
    return "\n\n".join(parts)


def name_of(file: ChangedFile) -> str:
    return file.path.removeprefix("stepllm/")


def is_data(file: ChangedFile) -> bool:
    return file.binary or any(len(line) > LONGEST_LINE for line in file.hunks())


def fold(summary: str, text: str, unfolded: bool = False) -> str:
    return f"<details{' open' * unfolded}><summary>{summary}</summary>\n\n{text}\n\n</details>"


def toctree(pages: list[str], *options: str) -> str:
    return "\n".join(["\n\n```{toctree}", *options, "", *pages, "```\n"])
