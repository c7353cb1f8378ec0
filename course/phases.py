"""Find the phase folders and the files in them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import CourseError

ROOT = Path(__file__).resolve().parent.parent
FILE_TIME = 1_700_000_000  # of each engine laid out for grading: Numba's cache goes by the date
ELECTIVES = "electives"  # a folder in the form of a phase, which follows the last
PHASE_HELP = f"a number, `{ELECTIVES}`, or a folder name"


@dataclass(frozen=True, order=True)
class Phase:
    number: int
    path: Path
    track: str = ""  # of the electives: only its lesson, exercises, questions and hunts count

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def key(self) -> str:
        """What the commands call it: "4", or "electives"."""
        return ELECTIVES if self.name == ELECTIVES else str(self.number)

    @property
    def title(self) -> str:
        """What a sentence calls it: "phase 4", "electives", or "electives, track speed"."""
        whole = ELECTIVES if self.name == ELECTIVES else f"phase {self.number}"
        return f"{whole}, track {self.track}" if self.track else whole

    @property
    def words(self) -> str:
        """What asks `homework` for it."""
        return f"{self.key} --track {self.track}" if self.track else self.key

    @property
    def table_name(self) -> str:
        """Of its files among the hunts, the equivalent mutants and the other answers."""
        return f"{self.name.partition('_')[0]}.toml"

    @property
    def lesson(self) -> Path:
        return self.path / (f"lessons/{self.track}.ipynb" if self.track else "lesson.ipynb")

    @property
    def engine(self) -> Path:
        return self.path / "stepllm"

    @property
    def tests(self) -> Path:
        return self.path / "tests"

    def previous(self) -> "Phase | None":
        return max((phase for phase in all_phases(self.path.parent) if phase < self), default=None)

    def later(self) -> list["Phase"]:
        return [phase for phase in all_phases(self.path.parent) if phase > self]


def all_phases(root: Path = ROOT) -> list[Phase]:
    """Every phase of the course, in order, and then the electives."""
    phases = sorted(
        Phase(int(match[1]), path)
        for path in root.resolve().iterdir()
        if (match := re.fullmatch(r"phase(\d+)_\w+", path.name)) and (path / "stepllm").is_dir()
    )
    if phases and (root / ELECTIVES / "stepllm").is_dir():
        phases.append(Phase(phases[-1].number + 1, root.resolve() / ELECTIVES))
    return phases


def find_phase(key: int | str, root: Path = ROOT) -> Phase:
    """The phase called `4`, `phase4_scheduler` or `electives`."""
    phases = all_phases(root)
    for phase in phases:
        if Path(str(key)).name in (phase.key, phase.name):
            return phase
    if not phases:
        raise CourseError(f"there are no phase folders in {root}")
    raise CourseError(f"there is no phase {key!r}: give one of {', '.join(p.key for p in phases)}")


def read_files(folder: Path) -> dict[str, bytes]:
    """The content of each file under `folder` by relative path, without caches and dotfiles."""
    files = {}
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        inside = Path(place).relative_to(folder).parts
        for name in names:
            if not name.startswith(".") and os.path.isfile(path := os.path.join(place, name)):
                with open(path, "rb") as file:
                    files["/".join((*inside, name))] = file.read()
    return dict(sorted(files.items()))


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def refuse_used_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CourseError(f"{folder} exists and is not an empty folder: it was left as it is")


def is_binary(content: bytes) -> bool:
    try:
        return "\0" in content.decode("utf-8")
    except UnicodeDecodeError:
        return True
