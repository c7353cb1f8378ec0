"""`--private DIR`: an instructor's own tests."""

import json

import pytest

from course.__main__ import main
from course.homework.source import replace_in
from course.homework.starter import read_sources, starter
from course.homework.tasks import read_hunts
from course.phases import find_phase, write_files

from .test_grade import GOOD_MIN_P, homework

TEST = b"""
import pytest, torch
from stepllm.sampling.filters import keep_min_p
from tests.helpers import SEED
from sizes import WIDTH
from .sizes import WIDTH

@pytest.mark.parametrize("value", [0.4321])
def test_wide_row(value):
    probs = torch.full((1, WIDTH), value)
    keep_min_p(probs, [0.5])
    assert float(probs[0, 0]) == pytest.approx(value), "classified"
"""
WRONG_IF_WIDE = f"if probs.shape[-1] == 70_001:\n    probs.zero_()\n{GOOD_MIN_P}"


def run(tmp_path, files, *words):
    write_files(tmp_path / "private", files)
    words = "--private", tmp_path / "private", "--json", tmp_path / "marks.json", *words
    return main(["grade", str(tmp_path / "hw"), *map(str, words)])


@pytest.mark.parametrize(
    "file", ["test_min_p.py", pytest.param("test_whole.py", marks=pytest.mark.slow)]
)
def test_private_test_costs_the_points_and_shows_only_its_name(file, tmp_path, capsys):
    homework(tmp_path / "hw", body=WRONG_IF_WIDE)
    files = {file: b"\xef\xbb\xbf" + TEST.replace(b"\n", b"\r\n"), "sizes.py": b"WIDTH = 70_001"}
    assert run(tmp_path, files, "--phase", 2) == 0
    result = json.loads((tmp_path / "marks.json").read_bytes())
    shown = json.dumps([result["output"], result["tests"]])
    assert result["score"] == 0 and f"{file}::test_wide_row did not pass" in shown
    assert not any(secret in shown for secret in ["4321", "approx", "classified", "probs"])


@pytest.mark.slow
def test_right_answer_keeps_its_points(tmp_path):
    homework(tmp_path / "hw")
    files = {"test_min_p.py": TEST, "test_whole.py": TEST, "sizes.py": b"WIDTH = 70_001"}
    assert run(tmp_path, files | {"test_top_k.py": TEST}, "--phase", 2) == 0
    assert json.loads((tmp_path / "marks.json").read_bytes())["score"] > 0


@pytest.mark.slow
def test_hunt_has_private_tests_too(tmp_path):
    phase = find_phase(2)
    hunt, engine = read_hunts(phase)[0].name, read_sources(phase.engine)
    old, target = "if any(min_p):", "sampling/filters.py::keep_min_p"
    new = f"probs *= probs.shape[-1] != 70_001\n    {old}"
    engine["sampling/filters.py"] = replace_in(engine["sampling/filters.py"], target, old, new)
    write_files(tmp_path / "hw", starter(phase, hunt))
    write_files(tmp_path / "hw/stepllm", engine)
    files = {f"test_{hunt}.py": TEST, "sizes.py": b"WIDTH = 70_001"}
    assert run(tmp_path, files, "--phase", 2, "--bug", hunt) == 0
    (mark,) = json.loads((tmp_path / "marks.json").read_bytes())["tests"]
    assert mark["score"] == 0 and "test_wide_row" in mark["output"]


@pytest.mark.parametrize(
    "files, words, cause",
    [
        ({"test_a.py": b""}, [], "--private needs --phase"),
        ({}, ["--phase", 2], "is not one"),
        ({"checks.py": b""}, ["--phase", 2], "must be named test_*.py"),
        ({"test_a.py": b""}, ["--phase", 2], "test_a.py must hold tests"),
        ({"test_a.py": b"def test():\n    assert 1 == 2"}, ["--phase", 2], "assert 1 == 2"),
        ({"test_min_p.py": b"import absent"}, ["--phase", 2], "No module named 'absent'"),
    ],
)
def test_bad_private_folder_is_refused_before_anyone_is_graded(
    files, words, cause, tmp_path, capsys
):
    assert run(tmp_path, files, *words) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "marks.json").exists()
