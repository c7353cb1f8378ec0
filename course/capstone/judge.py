"""Score capstones: the referee runs each beside the engine that was handed out.

Both scores come from one run. With a run for each, an engine could tell which it was in, and be
another engine there.
"""

import math
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import CourseError
from ..phases import FILE_TIME, write_files
from .referee import Foul
from .referee.contestant import Contestant
from .referee.model import Model
from .referee.progress import bar
from .referee.run import Run
from .referee.scenario import Scenario
from .referee.score import counted_score
from .starter import TINY, reference

SECONDS = 180  # that a student's engine may take in all, compiling included
WARM_UP = 0.015  # the size of a scenario that goes first and is not scored, so that kernels compile


@dataclass(frozen=True)
class Scores:
    """The reference's are both 1."""

    counted: float
    wall_clock: float
    explanation: str


@contextmanager
def on_reference() -> Iterator[None]:
    try:
        yield
    except Foul as foul:  # which is not the student's
        raise CourseError(f"the reference engine does not run here: {foul}") from None


@dataclass
class Judge:
    scratch: Path
    seed: int
    memory_mib: int = 4096
    time_scale: float = 1

    def score(self, engine: Mapping[str, bytes]) -> Scores:
        """An engine that breaks a rule scores 0, and is told which."""
        torch.set_num_threads(1)
        if not (self.scratch / "reference").exists():
            self._lay_out("reference", reference())
        with closing(Contestant(self.scratch / "reference", math.inf)) as baseline:
            with on_reference():
                ours = self._start(baseline)
            folder = self._lay_out("student", engine)
            with closing(Contestant(folder, SECONDS * self.time_scale, self.memory_mib)) as student:
                try:
                    self._take_turns(theirs := self._start(student), ours)
                except Foul as foul:
                    return Scores(0, 0, f"no score: {foul}")
        counted = counted_score(theirs.on_time_by_kind(), ours.on_time_by_kind())
        speed = ours.seconds / theirs.seconds
        lines = [
            f"this engine: {theirs.summary()}",
            f"the reference: {ours.summary()}",
            f"their steps took {theirs.seconds:.1f} and {ours.seconds:.1f} seconds",
        ]
        return Scores(round(counted, 3), round(counted * speed, 3), "\n".join(lines))

    def _start(self, engine: Contestant) -> Run:
        other = self.seed + 2**32
        Run(engine, Scenario(TINY, other, size=WARM_UP), Model(TINY, other)).play()
        return Run(engine, Scenario(TINY, self.seed), Model(TINY, self.seed))

    def _take_turns(self, theirs: Run, ours: Run) -> None:
        """So that a slow spell of the machine hits both alike."""
        watched = sys.stderr.isatty()  # a grader's log has no use for bars
        with bar("Served", len(theirs.scenario.requests), watched) as served:
            while not (theirs.over and ours.over):
                if ours.over or (not theirs.over and theirs.now <= ours.now):
                    theirs.step()
                else:
                    with on_reference():
                        ours.step()
                served.update(min(theirs.served, ours.served) - served.n)
        theirs.check(watched)

    def _lay_out(self, name: str, engine: Mapping[str, bytes]) -> Path:
        """With the reference's compiled kernels, which Numba uses if their files are the same."""
        folder, compiled = self.scratch / name, self.scratch / "reference" / "stepllm"
        shutil.rmtree(folder, ignore_errors=True)
        kernels = {str(p.relative_to(compiled)): p.read_bytes() for p in compiled.rglob("*.nb[ic]")}
        write_files(folder / "stepllm", {**kernels, **engine})
        for file in engine:
            os.utime(folder / "stepllm" / file, (FILE_TIME, FILE_TIME))
        return folder
