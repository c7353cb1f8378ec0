"""What a phase sets: exercises, questions and an extension (chapters.toml), and bug hunts."""

import random
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any, TypeVar

from .. import CourseError
from ..chapters import read_table
from ..phases import Phase

HUNTS = Path(__file__).parent / "hunts"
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

    @property
    def targets(self) -> list[str]:
        return [self.target]


@dataclass(frozen=True)
class Question:
    text: str
    rubric: list[str]  # one point each
    script: str = ""  # takes the measurement
    values: dict[str, list[int | float | str]] = field(default_factory=dict)  # for each $name

    def drawn(self, seed: int) -> "Question":
        """With one of its values in the place of each $name."""
        rng = random.Random(f"{seed} {self.text}")
        chosen = {name: rng.choice(options) for name, options in self.values.items()}
        texts = self.text, self.script, *self.rubric
        text, script, *rubric = (Template(t).safe_substitute(chosen) for t in texts)
        return Question(text, rubric, script)


def read_exercises(phase: Phase) -> list[Exercise]:
    return _build(Exercise, read_table(phase).get("exercise", []), f"{phase.name}/chapters.toml")


def read_questions(phase: Phase, seed: int = 0) -> list[Question]:
    entries = read_table(phase).get("question", [])
    return [q.drawn(seed) for q in _build(Question, entries, f"{phase.name}/chapters.toml")]


def read_extension(phase: Phase) -> str:
    return str(read_table(phase).get("extension", {}).get("text", ""))


def read_hunts(phase: Phase) -> list[Hunt]:
    path = HUNTS / f"phase{phase.number}.toml"
    if not path.exists():
        return []
    return _build(Hunt, tomllib.loads(path.read_text(encoding="utf-8"))["hunt"], path.name)


def find_hunt(phase: Phase, name: str) -> Hunt:
    hunts = {hunt.name: hunt for hunt in read_hunts(phase)}
    if name not in hunts:
        known = ", ".join(hunts) or "none"
        raise CourseError(f"{phase.name} has no bug hunt {name!r}: it has {known}")
    return hunts[name]


def read_tasks(phase: Phase, hunt: str | None) -> list[Task]:
    """What one folder is scored on: a single hunt, or all of the phase's exercises."""
    tasks: list[Task] = [find_hunt(phase, hunt)] if hunt else [*read_exercises(phase)]
    if not tasks:
        raise CourseError(f"{phase.name} has no exercises")
    return tasks


def points_for(phase: Phase, tasks: list[Task]) -> dict[str, int]:
    """A folder from before the phase gained exercises is marked as its own handout said."""
    points = {task.name: task.points for task in tasks}
    earlier = read_table(phase).get("earlier_points", [])
    return next((table for table in earlier if table.keys() == points.keys()), points)


def _build(kind: type[T], entries: list[dict[str, Any]], where: str) -> list[T]:
    built = []
    for position, entry in enumerate(entries, start=1):
        try:
            built.append(kind(**entry))
        except TypeError as error:
            raise CourseError(f"{where}: {kind.__name__.lower()} {position}: {error}") from None
    return built
