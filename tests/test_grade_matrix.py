"""Every exercise and hunt against its tests. `make test` runs a seeded sample of them."""

import os
import random
import subprocess
import sys
from importlib.util import find_spec

import pytest

from course.grade import grade
from course.grade.runner import Runner
from course.homework import measurements, write_homework
from course.homework.starter import checks, read_sources, starter, unsolved
from course.homework.tasks import read_exercises, read_hunts
from course.phases import write_files

from .test_homework import PHASES, each_phase

SEED = int(os.environ.get("STEPLLM_SEED", 0))


def sampled(read, count):
    """Kernels and servers take too long to be in the sample."""
    cases = [(phase, task) for phase in PHASES for task in read(phase)]
    quick = [case for case in cases if case[0].number <= 6]
    chosen = random.Random(SEED).sample(quick, count)
    params = [
        pytest.param(
            p, t, id=f"{p.key}-{t.name}", marks=() if (p, t) in chosen else pytest.mark.slow
        )
        for p, t in cases
    ]
    return pytest.mark.parametrize("phase, task", params)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("scratch"), SEED)


def skip_without_triton(*tasks):
    if any(task.interpreted for task in tasks) and not find_spec("triton"):
        pytest.skip("Triton is not installed")


def run(runner, phase, task, missing):
    """The task's tests on the reference, less the missing tasks: as `pytest` in the folder."""
    skip_without_triton(task)
    engine = unsolved(read_sources(phase.engine), missing)
    files = {f"stepllm/{name}": content for name, content in engine.items()} | checks(phase)
    return runner.run(files, task.tests, task.cpu_seconds, interpreted=task.interpreted)


@each_phase
def test_untouched_starter_scores_nothing(phase, tmp_path, runner):
    write_homework(phase, tmp_path)
    report = grade(tmp_path, runner)
    assert (report.score, report.max_score, report.notes) == (0, 100, [])


@pytest.mark.slow
@each_phase
def test_reference_scores_full_marks(phase, tmp_path, runner):
    skip_without_triton(*read_exercises(phase))
    write_homework(phase, tmp_path)
    write_files(tmp_path / "stepllm", read_sources(phase.engine))
    report = grade(tmp_path, runner)
    assert report.score == 100, report


@sampled(read_exercises, 4)
def test_one_solved_exercise_earns_exactly_its_points(phase, task, tmp_path, runner):
    skip_without_triton(task)
    write_homework(phase, tmp_path)
    others = [exercise for exercise in read_exercises(phase) if exercise != task]
    write_files(tmp_path / "stepllm", unsolved(read_sources(phase.engine), others))
    report = grade(tmp_path, runner)
    assert {m.name: m.score for m in report.marks if m.score} == {task.name: task.points}, report


@sampled(read_exercises, 4)
def test_exercises_tests_cannot_pass_without_it(phase, task, runner):
    assert f"exercise {task.name}:" in run(runner, phase, task, [task])


@sampled(read_exercises, 2)
def test_handouts_order_of_work_is_enough_to_pass_each_exercises_tests(phase, task, runner):
    exercises = read_exercises(phase)
    assert run(runner, phase, task, exercises[exercises.index(task) + 1 :]) is None


@sampled(read_hunts, 3)
def test_planted_bug_is_caught_and_its_fix_earns_the_points(phase, task, tmp_path, runner):
    write_files(tmp_path, starter(phase, task.name))
    (mark,) = grade(tmp_path, runner).marks
    assert mark.score == 0 and "did not pass" in mark.output, mark
    write_files(tmp_path / "stepllm", read_sources(phase.engine))
    report = grade(tmp_path, runner)
    assert report.score == task.points, report


@sampled(read_hunts, 1)
def test_hunts_command_shows_the_symptom_until_it_is_mended(phase, task, tmp_path):
    def show():
        return subprocess.run([sys.executable, "symptom.py"], cwd=tmp_path, capture_output=True)

    write_files(tmp_path, starter(phase, task.name))
    broken = show()
    write_files(tmp_path / "stepllm", read_sources(phase.engine))
    mended = show()
    assert broken.returncode == 1 and mended.returncode == 0, mended.stderr
    assert broken.stdout and broken.stdout != mended.stdout


@pytest.mark.slow
@each_phase
def test_questions_scripts_print_other_numbers_for_other_seeds(phase):
    for printed in zip(*(measurements(phase, seed) for seed in range(3)), strict=True):
        assert all(printed) and len(set(printed)) > 1
