"""`python -m course mutants 5`: find the wrong answers that an exercise's tests let through."""

import argparse
import multiprocessing
import os
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .. import CourseError
from ..chapters import all_units, find_unit, units_of
from ..grade.runner import Runner
from ..homework.starter import checks, read_sources
from ..homework.tasks import Exercise, read_exercises
from ..phases import PHASE_HELP, Phase, find_phase
from .generate import Mutant, mutants_of

EQUIVALENT = Path(__file__).parent / "equivalent"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("phase", nargs="?", help=f"{PHASE_HELP} (default: all)")
    add("--track", metavar="NAME", help="only this track of the electives")
    add("--exercise", nargs="+", metavar="NAME", help="only these exercises")
    add("--only", nargs="+", type=int, metavar="N", help="only the mutants with these numbers")
    add("--list", action="store_true", help="show the mutants, and run nothing")
    add("--seed", type=int, default=0, help="vary the tests' inputs")
    add("--jobs", type=int, default=1, metavar="N", help="try this many mutants at once")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a survivor has no reason on file, or a reason has no survivor."""
    if not (args.jobs > 0 and 0 <= args.seed < 2**32):
        raise CourseError("--jobs must be positive, and --seed from 0 to 2**32 - 1")
    cases = [(unit, exercise) for unit in _units(args) for exercise in read_exercises(unit)]
    known = [exercise.name for _, exercise in cases]
    for name in set(args.exercise or ()) - set(known):
        raise CourseError(f"there is no exercise {name!r} here: {_advice(name, known)}")
    cases = [case for case in cases if case[1].name in (args.exercise or known)]
    problems = 0
    with tempfile.TemporaryDirectory(prefix="mutants-", ignore_cleanup_errors=True) as scratch:
        for interpreted in False, True:
            with _workers(args.jobs, interpreted) as workers:
                for phase, exercise in (c for c in cases if c[1].interpreted == interpreted):
                    problems += _measure(phase, exercise, args, workers, Path(scratch))
    return int(problems > 0)


def _units(args: argparse.Namespace) -> list[Phase]:
    if args.phase is None:
        if args.track:
            raise CourseError("--track needs a phase: `mutants electives --track NAME`")
        return all_units()
    phase = find_phase(args.phase)
    return [find_unit(phase, args.track)] if args.track else units_of(phase)


def _advice(name: str, known: list[str]) -> str:
    for unit in all_units():
        if name in [exercise.name for exercise in read_exercises(unit)]:
            there = f"python -m course mutants {unit.key} --exercise {name}"
            return f"it is in {unit.title}. Try `{there}`"
    return f"choose from {', '.join(known)}"


def read_equivalents(phase: Phase, exercise: Exercise) -> dict[str, str]:
    """For each mutant that is a right answer after all, the reason why."""
    path = EQUIVALENT / phase.table_name
    table = tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    entries = table.get(exercise.name, [])
    return {name: " ".join(e["reason"].split()) for e in entries for name in e["mutants"]}


def first_failure(
    runner: Runner, phase: Phase, exercise: Exercise, mutant: Mutant | None
) -> str | None:
    """What the grader would say to this mutant, or to the reference: None for full marks."""
    engine = read_sources(phase.engine)
    engine = mutant.planted(engine) if mutant else engine
    files = {f"stepllm/{name}": content for name, content in engine.items()} | checks(phase)
    # A worker that was started under the interpreter can fork, which is ten times as quick.
    afresh = exercise.interpreted and os.environ.get("TRITON_INTERPRET") != "1"
    return runner.run(files, exercise.tests, exercise.cpu_seconds, interpreted=afresh)


def _workers(count: int, interpreted: bool) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, _choose_triton, (interpreted,))


def _choose_triton(interpreted: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))


def _try(
    scratch: Path, seed: int, phase: Phase, exercise: Exercise, mutant: Mutant | None
) -> str | None:
    return first_failure(Runner(scratch / str(os.getpid()), seed), phase, exercise, mutant)


def _measure(
    phase: Phase,
    exercise: Exercise,
    args: argparse.Namespace,
    workers: ProcessPoolExecutor,
    scratch: Path,
) -> int:
    """Print one exercise's result, and return the number of things to put right."""
    title = f"{phase.title}, {exercise.name}"
    mutants = dict(enumerate(mutants_of(exercise, read_sources(phase.engine)), start=1))
    mutants = {n: mutant for n, mutant in mutants.items() if n in (args.only or mutants)}
    if not mutants:
        raise CourseError(f"{title} has no mutant with such a number: see --list")
    if args.list:
        print(title, *(f"{n:5} {mutant.name}" for n, mutant in mutants.items()), sep="\n")
        return 0
    if exercise.interpreted and not find_spec("triton"):
        print(f"{title}: not measured, for it needs Triton")
        return 1
    attempt = partial(_try, scratch, args.seed, phase, exercise)
    if failure := workers.submit(attempt, None).result():
        print(f"{title}: not measured, for the reference fails\n{failure}")
        return 1
    failures = dict(zip(mutants, workers.map(attempt, mutants.values()), strict=True))
    killed = [n for n, failure in failures.items() if failure]
    share = 100 * len(killed) // len(mutants)
    print(f"{title}: killed {len(killed)} of {len(mutants)} ({share}%)")
    lines = list(_remarks(mutants, killed, read_equivalents(phase, exercise)))
    print(*(f"{line}\n" for line, _ in lines), sep="", end="", flush=True)
    return sum(is_problem for _, is_problem in lines)


def _remarks(
    mutants: dict[int, Mutant], killed: Sequence[int], reasons: dict[str, str]
) -> Iterator[tuple[str, bool]]:
    for n, mutant in mutants.items():
        reason = reasons.get(mutant.name)
        if reason and n in killed:
            yield f"{n:5} KILLED, though it is listed as equivalent: {mutant.name}", True
        elif reason:
            yield f"{n:5} equivalent: {mutant.name}\n{'':8}{reason}", False
        elif n not in killed:
            yield f"{n:5} SURVIVED: {mutant.name}", True
