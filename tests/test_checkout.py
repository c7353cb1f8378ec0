"""One step as a folder, and all of them as a git repository."""

import os
import subprocess
import sys

import pytest

from course.__main__ import main
from course.checkout import standalone
from course.phases import read_files
from course.selection import selected
from course.steps import all_steps

from .synthetic import git


def test_a_step_has_each_file_at_its_latest_version_and_nothing_later(course, tmp_path):
    assert course.run("checkout", "1", "--chapter", "batching", "--out", str(tmp_path / "a")) == 0
    files = read_files(tmp_path / "a")
    assert b"batched" in files.pop("stepllm/engine.py")
    tests = {"tests/test_basics.py", "tests/test_batching.py"}
    assert set(files) == {"pytest.ini", "stepllm/tiny/weights.bin", *tests}


def test_without_a_chapter_it_is_the_phases_own_engine(course, tmp_path):
    assert course.run("checkout", "1", "--out", str(tmp_path / "a")) == 0
    assert read_files(tmp_path / "a/stepllm") == read_files(course.path(1, "stepllm"))


@pytest.mark.parametrize("command", [["checkout", "1"], ["history"]])
def test_a_folder_with_files_is_left_alone(course, capsys, command):
    before = course.snapshot()
    assert course.run(*command, "--out", str(course.path(0, "stepllm"))) == 1
    assert "not an empty folder" in capsys.readouterr().err
    assert course.snapshot() == before


def test_plain_pytest_runs_a_real_step_in_a_folder_of_any_name(tmp_path):
    folder = tmp_path / "第 5 step"
    assert main(["checkout", "5", "--chapter", "paging", "--out", str(folder)]) == 0
    subprocess.run(
        [sys.executable, "-m", "pytest", "tests/test_paging.py", "-k", "wastes_only"],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUTF8": "1"},
        check=True,
    )


def test_history_has_a_tagged_commit_for_each_real_step(tmp_path):
    assert main(["history", "--out", str(tmp_path)]) == 0
    steps = all_steps()
    assert git(tmp_path, "status", "--porcelain") == b""
    commits = git(tmp_path, "rev-list", "--reverse", "HEAD")
    assert git(tmp_path, "rev-parse", *(step.name for step in steps)) == commits
    for step in steps[::-5]:
        git(tmp_path, "checkout", step.name)
        assert read_files(tmp_path) == standalone(step.files())
        assert step.chapter.title in git(tmp_path, "log", "-1").decode()


def test_make_test_runs_a_file_where_it_or_its_code_is_new_and_in_the_last_phase(course):
    def runs(number):
        names = [name for name in selected(course.root) if name.startswith(f"phase{number}")]
        return [name.rpartition("/test_")[2].removesuffix(".py") for name in names]

    assert runs(0) == ["basics"]
    assert runs(1) == ["batching", "cache"]
    assert runs(2) == ["basics", "batching", "cache", "limit"]
    for text in "from ..stepllm.engine import Engine\n", "from ..stepllm.tiny import x\n":
        for number in 0, 1, 2:
            course.write(number, "tests/test_basics.py", text)
        assert ("basics" in runs(1)) == ("engine" in text)
    course.write(1, "tests/test_basics.py", "# edited\n")
    assert "basics" in runs(1)
    course.write(2, "tests/test_basics.py", "# edited\n")
    assert "basics" not in runs(1)  # the last phase runs this very version
