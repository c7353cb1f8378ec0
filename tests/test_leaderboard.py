"""The leaderboard, from marks that the grader has saved."""

import csv

import pytest

from course.__main__ import main
from course.grade.report import Mark, Report, write_json
from course.leaderboard import names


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
