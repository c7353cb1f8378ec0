"""What a unit sets: exercises, questions and an extension (chapters.toml), and bug hunts."""

import random
import tomllib
from dataclasses import dataclass, field
from string import Template
from typing import Any, TypeVar

from .. import CourseError
from ..chapters import all_units, find_unit, read_table, read_tracks, taught_in
from ..phases import Phase

HUNTS = "course/homework/hunts"  # from the root of a copy of the course
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Task:
    """Something that tests can score."""

    name: str
    title: str
    tests: list[str]  # "test_file.py" or "test_file.py::test_name"
    points: int
    minutes: int
    cpu_seconds: float = 15  # what its tests may use before they count as an endless loop
    interpreted: bool = False  # its tests run under Triton's interpreter, which needs Linux

    @property
    def targets(self) -> list[str]:
        """The functions that are the student's job, as "file.py::Class.method"."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Exercise(Task):
    chapter: str
    goal: str
    stubs: dict[str, str]  # target -> what its docstring gains, so that it is a full specification
    hints: list[str]
    needs: list[str] = field(default_factory=list)  # later exercises that its tests also run

    @property
    def targets(self) -> list[str]:
        return list(self.stubs)


@dataclass(frozen=True, kw_only=True)
class Hunt(Task):
    symptom: str
    cause: str  # for the instructor
    target: str
    old: str  # occurs once in the target, and is replaced by `new`
    new: str
    show: str = ""  # a script that prints the symptom, and fails for as long as it lasts
    reword: dict[str, str] = field(default_factory=dict)  # remarks that would give the fault away
    points: int = 10
    minutes: int = 30
    track: str = ""

    @property
    def targets(self) -> list[str]:
        return [self.target]


@dataclass(frozen=True)
class Question:
    text: str
    rubric: list[str]  # one point each
    script: str = ""  # takes the measurement
    values: dict[str, list[int | float | str]] = field(default_factory=dict)  # for each $name
    track: str = ""

    def drawn(self, seed: int) -> "Question":
        """With one of its values in the place of each $name."""
        rng = random.Random(f"{seed} {self.text}")
        chosen = {name: rng.choice(options) for name, options in self.values.items()}
        texts = self.text, self.script, *self.rubric
        text, script, *rubric = (Template(t).safe_substitute(chosen) for t in texts)
        return Question(text, rubric, script)


def read_exercises(phase: Phase) -> list[Exercise]:
    entries = read_table(phase).get("exercise", [])
    exercises = _build(Exercise, entries, f"{phase.name}/chapters.toml")
    if not phase.track:
        return exercises
    chapters = [chapter.name for chapter in taught_in(phase)]
    return [exercise for exercise in exercises if exercise.chapter in chapters]


def read_questions(phase: Phase, seed: int = 0) -> list[Question]:
    entries = read_table(phase).get("question", [])
    questions = _build(Question, entries, f"{phase.name}/chapters.toml")
    return [question.drawn(seed) for question in questions if phase.track in ("", question.track)]


def read_extension(phase: Phase) -> str:
    if phase.track:
        return read_tracks(phase)[phase.track].extension
    return str(read_table(phase).get("extension", {}).get("text", ""))


def read_hunts(phase: Phase) -> list[Hunt]:
    path = phase.path.parent / HUNTS / phase.table_name
    if not path.exists():
        return []
    hunts = _build(Hunt, tomllib.loads(path.read_text(encoding="utf-8"))["hunt"], path.name)
    return [hunt for hunt in hunts if phase.track in ("", hunt.track)]


def find_hunt(phase: Phase, name: str) -> Hunt:
    hunts = {hunt.name: hunt for hunt in read_hunts(phase)}
    if name in hunts:
        return hunts[name]
    lack = f"{phase.title} has no bug hunt {name!r}"
    for unit in all_units(phase.path.parent):
        if name in [hunt.name for hunt in read_hunts(unit)]:
            there = f"python -m course homework {unit.words} --bug {name}"
            raise CourseError(f"{lack}: it is in {unit.title}. Try `{there}`")
    raise CourseError(f"{lack}: it has {', '.join(hunts) or 'none'}")


def unit_to_set(phase: Phase, track: str | None, hunt: str | None) -> Phase:
    """A hunt knows its own track."""
    if hunt and not track and read_tracks(phase):
        track = find_hunt(phase, hunt).track
    return find_unit(phase, track)


def read_tasks(phase: Phase, hunt: str | None) -> list[Task]:
    """What one folder is scored on: a single hunt, or all of the phase's exercises."""
    tasks: list[Task] = [find_hunt(phase, hunt)] if hunt else [*read_exercises(phase)]
    if not tasks:
        raise CourseError(f"{phase.title} has no exercises")
    return tasks


def _build(kind: type[T], entries: list[dict[str, Any]], where: str) -> list[T]:
    built = []
    for position, entry in enumerate(entries, start=1):
        try:
            built.append(kind(**entry))
        except TypeError as error:
            raise CourseError(f"{where}: {kind.__name__.lower()} {position}: {error}") from None
    return built
