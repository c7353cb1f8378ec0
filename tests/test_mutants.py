"""The exercises' tests, measured: wrong answers fail them, and right ones pass however written."""

import random
import tomllib
from pathlib import Path

import pytest

from course.grade import grade
from course.grade.runner import Runner
from course.homework import write_homework
from course.homework.source import replace_body
from course.homework.starter import checks, read_sources
from course.homework.tasks import read_exercises
from course.mutants import first_failure, read_equivalents
from course.mutants.generate import mutants_of
from course.phases import all_phases, write_files

from .test_grade_matrix import SEED, skip_without_triton
from .test_homework import PHASES, each_phase

EXERCISES = [(phase, exercise) for phase in PHASES for exercise in read_exercises(phase)]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("scratch"), SEED)


def answers(phase, kind):
    """Model-written answers, `right` or `wrong`, from tests/answers."""
    path = Path(__file__).parent / "answers" / phase.table_name
    return tomllib.loads(path.read_text(encoding="utf-8")).get(kind, []) if path.exists() else []


def written_in(engine, exercise, answer):
    for name, body in answer["bodies"].items():
        (target,) = [target for target in exercise.targets if target.endswith(f"::{name}")]
        file = target.partition("::")[0]
        engine = engine | {file: replace_body(engine[file], target, body.strip("\n"))}
    return engine


def each_answer(kind, count):
    cases = [(p, e, a) for p, e in EXERCISES for a in answers(p, kind) if a["exercise"] == e.name]
    quick = [case for case in cases if case[0].number <= 6]
    chosen = random.Random(SEED).sample(quick, min(count, len(quick)))
    params = [
        pytest.param(
            *case,
            id=f"{case[0].key}-{case[1].name}",
            marks=() if case in chosen else pytest.mark.slow,
        )
        for case in cases
    ]
    return pytest.mark.parametrize("phase, exercise, answer", params)


def failure_of(runner, phase, exercise, answer):
    skip_without_triton(exercise)
    engine = written_in(read_sources(phase.engine), exercise, answer)
    files = {f"stepllm/{name}": content for name, content in engine.items()} | checks(phase)
    return runner.run(files, exercise.tests, exercise.cpu_seconds, interpreted=exercise.interpreted)


@pytest.mark.parametrize("phase", all_phases(), ids=lambda phase: phase.name)
def test_every_exercise_has_another_right_answer_and_no_reason_on_file_is_stale(phase):
    exercises, reference = read_exercises(phase), read_sources(phase.engine)
    assert {a["exercise"] for a in answers(phase, "right")} == {e.name for e in exercises}
    for exercise in exercises:
        reasons = read_equivalents(phase, exercise)
        assert set(reasons) <= {mutant.name for mutant in mutants_of(exercise, reference)}
        assert all(reasons.values())


@pytest.mark.parametrize(
    "phase, exercise",
    random.Random(SEED).sample([case for case in EXERCISES if case[0].number <= 6], 8),
    ids=lambda value: value.name,
)
def test_seeded_sample_of_mutants_is_killed(phase, exercise, runner):
    """`python -m course mutants` tries them all."""
    equivalent = read_equivalents(phase, exercise)
    mutants = mutants_of(exercise, read_sources(phase.engine))
    assert first_failure(runner, phase, exercise, None) is None
    for mutant in random.Random(SEED).sample([m for m in mutants if m.name not in equivalent], 3):
        assert first_failure(runner, phase, exercise, mutant), mutant.name


@each_answer("right", 4)
def test_right_answer_written_another_way_passes(phase, exercise, answer, runner):
    assert failure_of(runner, phase, exercise, answer) is None, answer["how"]


@each_answer("wrong", 4)
def test_plausible_wrong_answer_fails_an_assertion(phase, exercise, answer, runner):
    failure = failure_of(runner, phase, exercise, answer)
    assert failure and "did not pass" in failure and "NameError" not in failure, answer["how"]


@pytest.mark.slow
@each_phase
def test_right_answers_all_together_earn_full_marks(phase, tmp_path, runner):
    exercises = {exercise.name: exercise for exercise in read_exercises(phase)}
    skip_without_triton(*exercises.values())
    engine = read_sources(phase.engine)
    for answer in answers(phase, "right"):
        if answer["exercise"] in exercises:  # else it is another track's
            engine = written_in(engine, exercises[answer["exercise"]], answer)
    write_homework(phase, tmp_path)
    write_files(tmp_path / "stepllm", engine)
    report = grade(tmp_path, runner)
    assert report.score == 100, report
