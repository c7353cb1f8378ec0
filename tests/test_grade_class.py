"""One submission never harms another, and marks that were given are never lost."""

import csv
import json
import os
from pathlib import Path

import psutil
import pytest

import course.grade
from course.__main__ import main
from course.checkout import PYTEST_INI
from course.grade import grade, trial
from course.grade.report import Mark, Report
from course.grade.runner import Runner

from .test_grade import GOOD_MIN_P, earned, homework

NO_BREAK = "print(f\"{'a\u00a0b'}\")"


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path / "scratch")


def run_test(runner, body):
    files = {"pytest.ini": PYTEST_INI, "tests/test_a.py": f"def test():\n    {body}".encode()}
    return runner.run(files, ["test_a.py"], 15)


def test_no_break_space_in_an_f_string_earns_its_marks(tmp_path, runner):
    folder = homework(tmp_path / "hw", body=f"{NO_BREAK}\n{GOOD_MIN_P}", end=NO_BREAK)
    report = grade(folder, runner)
    assert earned(report) == ["min_p"] and not report.notes


def test_graders_own_failure_costs_one_exercise_or_one_submission(tmp_path, runner, monkeypatch):
    folder = homework(tmp_path / "hw")
    monkeypatch.setattr(trial, "combine", lambda *_: 1 / 0)
    report = grade(folder, runner)
    (note,) = report.notes
    assert "min_p" in note and "grader's failure" in note and "ZeroDivisionError" in note
    assert not report.complete and "min_p" not in [mark.name for mark in report.marks]
    assert report.marks
    monkeypatch.setattr(course.grade, "read_submission", lambda _: {}[0])
    report = grade(folder, runner)
    assert not report.complete and "grader's failure" in report.notes[0]


@pytest.fixture
def quick_marks(tmp_path, monkeypatch):
    """Each submission earns 7, except that Ctrl-C is pressed during the one called "stop"."""

    def grade(path, *_):
        if path.name == "stop":
            raise KeyboardInterrupt
        return Report(str(path), "phase 2", [Mark("min_p", 7, 10, "")])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(course.grade, "grade", grade)


def scores(path):
    return [row["score"] for row in csv.DictReader(Path(path).read_text("utf-8-sig").splitlines())]


def test_ctrl_c_keeps_the_marks_so_far_in_a_classs_format(quick_marks):
    assert main(["grade", "a", "stop", "c", "--json", "marks.json"]) == 130
    marks = json.loads(Path("marks.json").read_bytes())
    assert [result["score"] for result in marks["submissions"]] == [7]
    assert marks["waiting"] == ["stop", "c"] and scores("marks.csv") == ["7"]
    assert sorted(os.listdir()) == ["marks.csv", "marks.json"]


def test_table_that_nobody_named_is_replaced_only_if_it_is_the_marks_own(quick_marks, capsys):
    table = Path("marks.csv")
    main(["grade", "a", "b", "--json", "marks.json"])
    main(["grade", "a", "b", "c", "--json", "marks.json"])
    assert scores(table) == ["7"] * 3
    main(["grade", "x", "y", "--csv", "other.csv"])
    for mine in b"name,mark\n", table.read_bytes() + b"a remark", Path("other.csv").read_bytes():
        table.write_bytes(mine)
        assert main(["grade", "a", "b", "--json", "marks.json"]) == 0
        assert table.read_bytes() == mine and "marks.csv is left" in capsys.readouterr().out
    main(["grade", "a", "b", "--json", "marks.json", "--csv", "marks.csv"])
    assert scores(table) == ["7"] * 2


def test_one_file_is_not_written_in_both_formats(quick_marks):
    assert main(["grade", "a", "b", "--json", "marks.csv"]) == 0
    assert main(["grade", "a", "--json", "marks.csv", "--csv", "./marks.csv"]) == 1
    assert len(json.loads(Path("marks.csv").read_bytes())["submissions"]) == 2


def meanwhile(monkeypatch, action):
    """Do this while the submission called "b" is graded."""
    grade = course.grade.grade
    monkeypatch.setattr(
        course.grade, "grade", lambda path, *_: [path.name == "b" and action(), grade(path)][1]
    )


def test_table_that_is_edited_during_the_run_keeps_its_edits(quick_marks, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    meanwhile(monkeypatch, lambda: Path("marks.csv").write_bytes(b"mine"))
    assert main(["grade", "a", "b", "--json", "marks.json"]) == 1
    assert Path("marks.csv").read_bytes() == b"mine"


@pytest.mark.parametrize(
    "rival", ["grade x --json marks.json", "grade x --csv marks.csv", "leaderboard a --out ."]
)
def test_second_run_on_the_same_file_is_refused(rival, quick_marks, monkeypatch, capsys):
    monkeypatch.setattr("course.leaderboard.read_capstones", lambda _: ([], []))
    statuses = []
    meanwhile(monkeypatch, lambda: statuses.append(main(rival.split())))
    assert main(["grade", "a", "b", "--json", "marks.json"]) == 0
    assert statuses == [1] and "another run is writing" in capsys.readouterr().err
    assert scores("marks.csv") == ["7", "7"]


def test_lone_submission_that_is_cut_short_says_so(quick_marks):
    assert main(["grade", "stop", "--json", "marks.json"]) == 130
    result = json.loads(Path("marks.json").read_bytes())
    assert "stopped before it finished" in result["output"] and not result["extra_data"]["complete"]


def test_locked_csv_loses_no_marks(quick_marks, tmp_path, monkeypatch, capsys):
    def locked(source, target, replace=os.replace):
        if Path(target) == tmp_path / "marks.csv":
            raise PermissionError(13, "in use")
        replace(source, target)

    monkeypatch.setattr(os, "replace", locked)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["grade", "a", "b", "--json", "marks.json"]) == 1
    spare = capsys.readouterr().err.splitlines()[-1].partition("the marks are in ")[2]
    assert scores(spare) == ["7", "7"]
    assert len(json.loads(Path("marks.json").read_bytes())["submissions"]) == 2


def test_memory_limit_fits_the_container_by_default(quick_marks, monkeypatch, capsys):
    Path("limit").write_text(f"{3 * 2**30}\n")
    monkeypatch.setattr(course.grade, "CGROUP_LIMITS", ["limit"])
    main(["grade", "a", "--memory", "2048"])
    assert not capsys.readouterr().err
    main(["grade", "a"])
    assert not capsys.readouterr().err and course.grade.memory_limit(None) == 2048
    main(["grade", "a", "--memory", "4096"])
    assert "this container has 3072 MiB" in capsys.readouterr().err


def test_compiled_kernels_do_not_reach_the_next_submission(tmp_path, runner):
    body = (
        "import pathlib\nkernel = pathlib.Path('stepllm/__pycache__/mine.nbc')\n"
        "was_there = kernel.exists()\nkernel.parent.mkdir(exist_ok=True)\nkernel.touch()\n"
        "raise KeyError(f'found {was_there}')"
    )
    folder = homework(tmp_path / "hw", body=body)
    assert all("'found False'" in str(grade(folder, runner)) for _ in range(2))


def test_run_leaves_no_process_no_example_and_no_obstacle_behind(tmp_path, runner):
    pid = tmp_path / "pid"
    steps = [
        "import os, subprocess, sys, pathlib, hypothesis",
        "assert hypothesis.configuration.storage_directory().path.is_relative_to(os.getcwd())",
        "command = [sys.executable, '-c', 'import time; time.sleep(600)']",
        "stray = subprocess.Popen(command, start_new_session=True)",
        f"pathlib.Path({str(pid)!r}).write_text(str(stray.pid))",
        "os.makedirs('locked/inner'); os.chmod('locked', 0)",
    ]
    assert run_test(runner, "; ".join(steps)) is None
    assert run_test(runner, "import os; assert not os.path.exists('locked')") is None
    number = int(pid.read_text())
    assert not psutil.pid_exists(number) or psutil.Process(number).status() == "zombie"
