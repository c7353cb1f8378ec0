"""What a phase changes in the engine, file by file and definition by definition."""

from dataclasses import dataclass

from .definitions import HEADER, Definition, split_definitions, split_lines
from .phases import Phase, is_binary, read_files


@dataclass(frozen=True)
class Change:
    """A definition in the previous phase and in this one. Where it is absent it has no lines."""

    old: Definition
    new: Definition

    @property
    def name(self) -> str:
        return self.new.name


@dataclass(frozen=True)
class ChangedFile:
    path: str  # relative to stepllm/
    old: bytes | None  # None where the file does not exist
    new: bytes | None

    @property
    def binary(self) -> bool:
        return is_binary(self.old or b"") or is_binary(self.new or b"")

    def whole(self) -> Change:
        """The file as a single definition. A binary file has no lines."""

        def side(content: bytes | None) -> Definition:
            lines = split_lines(content.decode("utf-8")) if content and not self.binary else []
            return Definition(HEADER, (range(1, len(lines) + 1),), tuple(lines))

        return Change(side(self.old), side(self.new))

    def definitions(self) -> list[Change]:
        """Those added, edited or removed: none if only their order or spacing differs."""
        if not self.path.endswith(".py") or self.binary or not (self.old or self.new):
            return [self.whole()]
        old = split_definitions((self.old or b"").decode("utf-8"), self.path)
        new = split_definitions((self.new or b"").decode("utf-8"), self.path)
        changes = []
        for name in new | old:
            absent = Definition(name, (), ())
            changes.append(Change(old.get(name, absent), new.get(name, absent)))
        return [change for change in changes if change.old.lines != change.new.lines]


def changed_files(phase: Phase) -> list[ChangedFile]:
    """The engine files that differ from the previous phase's. In the first phase, all do."""
    previous = phase.previous()
    old = read_files(previous.engine) if previous else {}
    new = read_files(phase.engine)
    return [
        ChangedFile(path, old.get(path), new.get(path))
        for path in sorted(old | new)
        if old.get(path) != new.get(path)
    ]
