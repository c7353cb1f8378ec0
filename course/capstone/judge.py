"""Score capstones: the referee runs each beside the engine that was handed out."""

import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from .. import CourseError
from ..grade.runner import FILE_TIME
from ..phases import write_files
from .referee import Foul
from .referee.contestant import Contestant
from .referee.model import Model
from .referee.run import Run, replay
from .referee.scenario import Scenario
from .starter import TINY, reference

SECONDS = 180  # that a student's engine may take in all, compiling included
ROUNDS = 3  # on the wall clock, each with other requests


@dataclass(frozen=True)
class Scores:
    """Requests on time, as multiples of the reference's."""

    counted: float
    wall_clock: float
    explanation: str


@dataclass
class Judge:
    scratch: Path
    seed: int
    memory_mib: int = 4096
    time_scale: float = 1

    def score(self, engine: Mapping[str, bytes]) -> Scores:
        """An engine that breaks a rule scores 0, and is told which."""
        torch.set_num_threads(1)
        baseline = self.baseline
        folder = self._lay_out("student", engine)
        with closing(Contestant(folder, SECONDS * self.time_scale, self.memory_mib)) as student:
            try:
                counted = self._count(student)
                with closing(Contestant(self.scratch / "reference")) as ours:
                    races = [self._race(student, ours, n) for n in range(1, ROUNDS + 1)]
            except Foul as foul:
                return Scores(0, 0, f"no score: {foul}")
        theirs, ours_on_time = map(sum, zip(*races, strict=True))
        lines = [
            f"counted, this engine: {counted.summary()}",
            f"counted, the reference: {baseline.summary()}",
            f"wall clock: {theirs} requests on time in {ROUNDS} rounds, to the reference's "
            f"{ours_on_time}",
        ]
        ratios = counted.on_time() / baseline.on_time(), theirs / max(ours_on_time, 1)
        return Scores(round(ratios[0], 3), round(ratios[1], 3), "\n".join(lines))

    @cached_property
    def baseline(self) -> Run:
        """The reference's counted run, which serves for a whole class."""
        with closing(Contestant(self._lay_out("reference", reference()))) as ours:
            try:
                return self._count(ours)
            except Foul as foul:
                raise CourseError(f"the reference engine does not run here: {foul}") from None

    def _count(self, engine: Contestant) -> Run:
        run = Run(engine, Scenario(TINY, self.seed), Model(TINY, self.seed)).play()
        run.check()
        return run

    def _race(self, student: Contestant, ours: Contestant, number: int) -> tuple[int, int]:
        """Both run on their own kernels, taking turns, so that a slow spell hits them alike."""
        model = Model(TINY)
        timed = replay(self.baseline, ours, model)
        pace = sum(timed.durations) / timed.seconds  # the reference's units of work in a second
        scenario = Scenario(TINY, self.seed + number * 2**32)
        runs = [Run(engine, scenario, model, lambda s: s * pace) for engine in (student, ours)]
        while going := [run for run in runs if not run.over]:
            min(going, key=lambda run: run.now).step()
        runs[0].check()
        return runs[0].on_time(), runs[1].on_time()

    def _lay_out(self, name: str, engine: Mapping[str, bytes]) -> Path:
        """With the reference's compiled kernels, which Numba uses if their files are the same."""
        folder, compiled = self.scratch / name, self.scratch / "reference" / "stepllm"
        shutil.rmtree(folder, ignore_errors=True)
        kernels = {str(p.relative_to(compiled)): p.read_bytes() for p in compiled.rglob("*.nb[ic]")}
        write_files(folder / "stepllm", {**kernels, **engine})
        for file in engine:
            os.utime(folder / "stepllm" / file, (FILE_TIME, FILE_TIME))
        return folder
