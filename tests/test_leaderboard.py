"""The leaderboard, from marks that the grader has saved."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

import course.grade
from course.__main__ import main
from course.grade.report import Mark, Report, write_json
from course.leaderboard import names
from course.phases import read_files, write_files


def capstone(name, counted, output="fine"):
    scores = {"counted": counted, "wall_clock": counted / 2}
    return Report(name, "capstone", [Mark("capstone", counted, 1, output)], leaderboard=scores)


def test_ties_share_a_rank_and_names_stay_text(tmp_path):
    reports = [
        capstone("in/<img src=x>.zip", 1.0),
        capstone("in/=1+1", 2.5),
        capstone("in/张 三", 1.0),
        capstone("in/cheat", 0, "no score: dropped"),
        Report("in/$rows", notes=["not a zip"]),
    ]
    write_json(tmp_path / "marks.json", reports, seed=77)
    assert main(["leaderboard", str(tmp_path / "marks.json"), "--out", str(tmp_path)]) == 0
    with (tmp_path / "leaderboard.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(r["rank"], r["name"], r["wall_clock"], r["note"]) for r in csv.DictReader(file)]
    assert rows == [
        ("1", "'=1+1", "1.25", ""),
        ("2", "<img src=x>", "0.5", ""),
        ("2", "张 三", "0.5", ""),
        ("", "$rows", "0", "not a zip"),
        ("", "cheat", "0.0", "no score: dropped"),
    ]
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page and "<img" not in page and "张 三" in page
    assert "dropped" not in page


def test_name_is_what_tells_the_paths_apart():
    assert names(["in/ada/capstone.zip", "in/bo/capstone"]) == ["ada", "bo"]
    assert names(["C:\\in\\ada", "C:\\in\\bo"]) == ["ada", "bo"]
    assert names(["in/ada"]) == ["ada"]


@pytest.mark.parametrize(
    "other, seed, reason",
    [
        (capstone("b", 1), 2, "seeds [1, 2]"),
        (Report("b", "phase 4"), 1, "marks for phase 4"),
        (None, 1, "not a file that `grade --json` wrote"),
    ],
)
def test_marks_that_cannot_be_compared_are_refused(other, seed, reason, tmp_path, capsys):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    write_json(first, [capstone("a", 1)], 1)
    write_json(second, [other], seed) if other else second.write_text("[]")
    assert main(["leaderboard", str(first), str(second), "--out", str(tmp_path / "out")]) == 1
    assert reason in capsys.readouterr().err and not (tmp_path / "out").exists()


COMMAND = ["leaderboard", "a", "b", "c", "d"]


@pytest.fixture
def graded(tmp_path, monkeypatch):
    """Ctrl-C is pressed during the fourth folder. It returns what is graded after that."""
    calls = []

    def grade(path, runner, terms, seed):
        calls.append(path.name)
        if calls == list("abcd"):
            raise KeyboardInterrupt
        return replace(capstone(str(path), len(calls)), seed=seed)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(course.grade, "grade", grade)
    write_files(tmp_path, {f"{name}/stepllm/service.py": b"" for name in "abcd"})
    assert main(COMMAND) == 130
    return lambda: calls[4:]


def table(path="leaderboard/leaderboard.csv"):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    "again",
    [
        COMMAND,
        [*COMMAND, "leaderboard"],  # what `leaderboard *` has become
        ["leaderboard", "leaderboard/marks.json", "d"],
        ["leaderboard", "leaderboard/marks.json", "d", "--out", "other"],
    ],
)
def test_interrupted_leaderboard_resumes_on_its_own_seed(again, graded):
    assert main(again) == 0 and graded() == ["d"]
    rows = table("other/leaderboard.csv") if "other" in again else table()
    assert [(row["name"], row["counted"]) for row in rows] == [
        ("d", "5.0"),
        ("c", "3.0"),
        ("b", "2.0"),
        ("a", "1.0"),
    ]
    assert len({row["seed"] for row in rows}) == 1


def test_folder_that_has_changed_since_its_mark_is_graded_again(graded):
    Path("b/stepllm/service.py").write_text("better = True")
    assert main(COMMAND) == 0 and graded() == ["b", "d"]
    assert main(COMMAND) == 0 and graded() == ["b", "d"]
    assert len(table()) == len(table("leaderboard/marks.csv")) == 4


def test_folder_that_is_named_beside_its_saved_mark_is_ranked_once(graded):
    assert main(["leaderboard", "leaderboard/marks.json", "a", "d", "--out", "other"]) == 0
    assert [row["name"] for row in table("other/leaderboard.csv")] == list("dacb")


def test_lone_folder_that_was_interrupted_is_graded_by_the_same_command(graded):
    write_json(Path("marks.json"), [], 0, waiting=["d"])
    assert main(["leaderboard", "d", "--out", "."]) == 0 and graded() == ["d"]


@pytest.mark.parametrize(
    "words, mine, reason",
    [
        (["leaderboard", "a", "d"], None, "would lose its mark for b"),
        (["leaderboard", "leaderboard/marks.json"], None, "unfinished"),
        ([*COMMAND, "--seed", "4294967296"], None, "cannot be compared"),
        (COMMAND, "index.html", "would be lost"),
        (COMMAND, "leaderboard.csv", "would be lost"),
        (COMMAND, "marks.json", "not a file that `grade --json` wrote"),
    ],
)
def test_run_that_would_lose_or_mix_something_is_refused(words, mine, reason, graded, capsys):
    write_files(Path("leaderboard"), {mine: b"mine"} if mine else {})
    before = read_files(Path("leaderboard"))
    assert main(words) == 1 and reason in capsys.readouterr().err
    assert not graded() and read_files(Path("leaderboard")) == before


def test_marks_of_format_version_1_are_ranked_but_not_among_later_ones(graded, capsys):
    result = {"score": 4.5, "output": "", "tests": []}
    result["leaderboard"] = [{"name": "counted", "value": 4.5}, {"name": "wall_clock", "value": 3}]
    result["extra_data"] = {"format_version": 1, "submission": "a", "assignment": "capstone"}
    result["extra_data"] |= {"max_score": 1, "complete": True, "seed": 7}
    write_files(Path("old"), {"marks.json": json.dumps(result).encode()})
    assert main(["leaderboard", "old/marks.json"]) == 0
    assert [(row["counted"], row["format_version"]) for row in table()] == [("4.5", "1")]
    write_json(Path("new.json"), [capstone("b", 1)], 7)
    for more in "old/marks.json new.json", "old/marks.json d --out new", "a --out old":
        assert main(["leaderboard", *more.split()]) == 1
        assert "version" in capsys.readouterr().err and not graded()
