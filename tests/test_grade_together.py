"""Answers that pass alone and fail together, mostly on an engine of a few lines."""

from dataclasses import replace

import pytest

from course.checkout import PYTEST_INI
from course.grade import grade
from course.grade.report import Mark, Report
from course.grade.runner import Runner
from course.grade.submission import Submission
from course.grade.together import grade_together
from course.grade.trial import Trial
from course.homework.source import replace_body
from course.homework.starter import fingerprints, read_sources, unsolved
from course.homework.tasks import Exercise
from course.phases import find_phase, write_files

from .test_grade import GOOD_MIN_P, homework

REFERENCE = {
    "__init__.py": b"""
def unit():
    return 1

def pack(x):
    return [x]

def unpack(packed):
    return packed[0]

def double(x):
    return 2 * x * unit()

def invert(xs):
    return [1 / secret_of_the_reference for secret_of_the_reference in xs]
"""
}
TESTS = b"""
from stepllm import *

def test_pack():
    assert pack(3)

def test_unpack():
    assert unpack(pack(3)) == 3

def test_double():
    assert double(2) == 4

def test_invert():
    assert invert([double(1)]) == [0.5]
"""
TASKS = [
    Exercise(
        name=name,
        tests=[f"test_all.py::test_{name}"],
        stubs={f"__init__.py::{name}": ""},
        points=15,
        minutes=1,
        hints=[],
        **dict.fromkeys(["title", "chapter", "goal"], ""),
    )
    for name in ["pack", "unpack", "double", "invert"]
]
# Each works with the reference, and they disagree on what their shared list is for.
CLASH = {"pack": "kept.append(0)\nreturn [x]", "unpack": "kept.append(packed[0])\nreturn kept[0]"}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("scratch"))


def together(runner, bodies, tests=TESTS, extra=()):
    """The scores and the report, for a student whose answers all passed alone."""
    starter = unsolved(REFERENCE, TASKS)
    source = starter["__init__.py"] + b"\nkept = []\n"
    for name, body in bodies.items():
        source = replace_body(source, f"__init__.py::{name}", body)
    submission = Submission({"__init__.py": source}, fingerprints(starter))
    checks = {"pytest.ini": PYTEST_INI, "tests/test_all.py": tests}
    passed = [task for task in TASKS if task.name in bodies]
    report = Report("", marks=[Mark(task.name, 15, 15, "") for task in passed])
    grade_together(
        report, Trial(submission, REFERENCE, {}, TASKS, checks, runner), passed, [*extra]
    )
    return {mark.name: mark.score for mark in report.marks}, report


def test_two_answers_that_clash_lose_half_and_a_third_fault_is_still_found(runner):
    scores, report = together(runner, CLASH | {"double": "return x + 2"})
    assert scores == {"pack": 8, "unpack": 8, "double": 0} and report.complete
    for words in "pack (pack) and unpack (unpack)", "test_unpack did not pass", "assert 0 == 3":
        assert words in report.marks[0].output
    assert "test_invert did not pass" in report.marks[2].output


def test_answer_that_breaks_the_reference_is_blamed_without_quoting_it(runner):
    scores, report = together(runner, {"pack": "return [x]", "double": "return 4 * x - 4"})
    assert scores == {"pack": 15, "double": 0}
    assert "ZeroDivisionError" in report.marks[1].output and "secret" not in str(report)


def test_fault_that_needs_an_earlier_test_is_traced(runner):
    bodies = {"pack": "kept.append(x)\nreturn [x]", "double": "return 2 * x + len(kept)"}
    assert together(runner, bodies)[0] == {"pack": 8, "double": 8}


def test_crash_is_traced_to_its_test_and_its_answer(runner):
    crash = "import os\nreturn os._exit(3) if x == 1 else 2 * x"
    scores, report = together(runner, {"pack": "return [x]", "double": crash})
    assert scores == {"pack": 15, "double": 0} and "test_invert" in report.marks[1].output


@pytest.mark.slow
def test_endless_loop_is_traced_to_its_answer(runner):
    bodies = {"pack": "return [x]", "double": "while x == 1: pass\nreturn 2 * x"}
    scores, report = together(replace(runner, time_scale=0.1), bodies)
    assert scores == {"pack": 15, "double": 0} and "time limit" in report.marks[1].output


def test_edit_outside_the_exercises_is_named_and_hides_no_later_fault(runner):
    unpack = "assert not kept\nreturn packed[0]"
    bodies = {"unit": "return 5", "pack": "return [x]", "unpack": unpack}
    tests = TESTS + b"\ndef test_more():\n    kept.append(1)\n    unpack([1])\n"
    scores, report = together(runner, bodies, tests, ["test_all.py::test_more"])
    assert scores == {"pack": 15, "unpack": 0} and report.complete
    assert "outside the exercises (__init__.py::unit" in report.notes[0]


def test_failure_on_the_reference_too_costs_nothing(runner):
    tests = TESTS.replace(b"[0.5]", b"[]")
    scores, report = together(runner, {"pack": "return [x]", "double": "return x + x"}, tests)
    assert scores == {"pack": 15, "double": 15}
    assert not report.complete and "grader's failure" in report.notes[0]


def test_helpers_and_top_level_code_serve_all_answers_as_in_the_students_folder(runner):
    bodies = {"pack": "kept.append(x)\nreturn len(kept)", "unpack": "return kept[packed - 1]"}
    scores, report = together(runner, bodies)
    assert scores == {"pack": 15, "unpack": 15} and not report.notes


@pytest.mark.slow
def test_two_filters_that_share_a_memo_lose_half_in_a_real_folder(tmp_path, runner):
    guard = "if users.setdefault('probs', {0!r}) != {0!r}:\n    raise KeyError('in use')\n".format
    path = homework(tmp_path, body=guard("min_p") + GOOD_MIN_P) / "stepllm/sampling/filters.py"
    ours = read_sources(find_phase(2).engine)["sampling/filters.py"].decode()
    top_k = ours[ours.index("def keep_top_k") :].partition("\n\n\n")[0].replace("keep_top_k", "top")
    body = guard("top_k") + "top(probs, top_k)"
    source = replace_body(path.read_bytes(), "sampling/filters.py::keep_top_k", body)
    write_files(path.parent, {path.name: source + f"\nusers = {{}}\n{top_k}\n".encode()})
    marks = [mark for mark in grade(tmp_path, runner).marks if mark.score]
    assert {mark.name for mark in marks} == {"top_k", "min_p"}
    assert all(mark.score == (mark.max_score + 1) // 2 for mark in marks)
    assert "keep_top_k" in marks[0].output and "KeyError" in marks[0].output
