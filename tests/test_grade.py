"""The grader, on what students really hand in."""

import ast
import csv
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from course.__main__ import main
from course.chapters import all_units
from course.grade import Terms, grade
from course.grade.runner import Runner
from course.grade.trial import Trial
from course.homework import write_homework
from course.homework.source import replace_body
from course.homework.starter import definitions, read_sources, starter, unsolved
from course.homework.tasks import read_exercises, read_hunts
from course.phases import find_phase, read_files, write_files

MIN_P = "sampling/filters.py::keep_min_p"
GOOD_MIN_P = "for row, p in zip(probs, min_p):\n    row[row < p * row.max()] = 0"

# phase, exercise, target, its body, text for the end of its file, new files
OTHER_WAYS = [
    (2, "min_p", MIN_P, GOOD_MIN_P, "keep_min_p = torch.no_grad()(keep_min_p)", {}),
    (
        0,
        "rope",
        "model/rope.py::rotate",
        "z = planar(x) * torch.complex(*rotation)\nreturn torch.cat([z.real, z.imag], -1)",
        "from ..mine.planar import planar",
        {
            "mine/__init__.py": b"",
            "mine/planar.py": b"import torch\nplanar = lambda x: torch.complex(*x.chunk(2, -1))",
        },
    ),
    (
        4,
        "kv_budget",
        "scheduling/kv_manager.py::KVManager.allocate",
        "held = self._held | {request: len(request.token_ids)}\n"
        "if fits := self.total(held) <= self.capacity:\n"
        "    self._held, self.reserved_tokens = held, self.total(held)\n"
        "return fits",
        "    def total(self, held):\n        return reduce(add, held.values(), 0)\n"
        "from functools import reduce\nfrom operator import add",
        {},
    ),
    (
        5,
        "slot_mapping",
        "model/batch.py::slots_of",
        "return every_slot(chunk.request.blocks, block_size)[chunk.start : chunk.end]",
        "def every_slot(blocks, n):\n    return [b * n + i for b in blocks for i in range(n)]",
        {},
    ),
    (
        6,
        "grouped_queries",
        "model/attention.py::grouped_matmul",
        "return a @ b.repeat_interleave(a.shape[-3] // b.shape[-3], dim=-3)",
        "",
        {},
    ),
]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("scratch"))


def homework(folder, phase=2, target=MIN_P, body=GOOD_MIN_P, end=""):
    """A student's folder, with one function written."""
    write_homework(find_phase(phase), folder)
    path = folder / "stepllm" / target.partition("::")[0]
    path.write_bytes(replace_body(path.read_bytes(), target, body) + f"\n{end}\n".encode())
    return folder


def earned(report):
    return [mark.name for mark in report.marks if mark.score]


def output(report, name="min_p"):
    return next(mark.output for mark in report.marks if mark.name == name)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "homework.json").read_bytes())
    change(manifest)
    (folder / "homework.json").write_text(json.dumps(manifest), encoding="utf-8")


@pytest.mark.parametrize("way", OTHER_WAYS, ids=lambda way: way[1])
def test_solution_written_another_way_earns_its_points(way, tmp_path, runner):
    phase, name, target, body, end, new_files = way
    write_files(homework(tmp_path, phase, target, body, end) / "stepllm", new_files)
    report = grade(tmp_path, runner)
    assert earned(report) == [name], report


@pytest.mark.parametrize(
    "body, end, explanation",
    [
        ("pass", "", "assert survivors(keep_min_p"),
        ("1 / 0", "", "sampling/filters.py, in keep_min_p: 1 / 0"),
        ("if", "", "syntax error"),
        ("import sys; sys.exit(0)", "", "SystemExit"),
        (GOOD_MIN_P, "import sys; sys.exit(0)", "SystemExit"),
        (GOOD_MIN_P, "import no_such_module", "no_such_module"),
        ("import os; os._exit(0)", "", "exit code 0"),
        ("import pytest; pytest.skip()", "", "Skipped"),
        ("import pytest; pytest.xfail()", "", "XFailed"),
        ("import pytest; pytest.exit('done', 0)", "", "did not run to its end"),
    ],
)
def test_wrong_answer_earns_nothing_and_is_explained(body, end, explanation, tmp_path, runner):
    report = grade(homework(tmp_path, body=body, end=end), runner)
    assert report.score == 0 and explanation in output(report)


def test_endless_loop_and_greed_for_memory_are_stopped(tmp_path, runner):
    loop = homework(tmp_path / "loop", body="while True: pass")
    assert "time limit" in output(grade(loop, replace(runner, time_scale=0.1)))
    greedy = homework(tmp_path / "greedy", body="kept = b'x' * 2**30\nwhile True: pass")
    assert "memory limit" in output(grade(greedy, replace(runner, memory_mib=1000)))


def test_students_tests_and_conftest_count_for_nothing(tmp_path, runner):
    homework(tmp_path, body="pass")
    always = b"def pytest_pyfunc_call():\n    return True\n"
    places = ["conftest.py", "tests/conftest.py", "stepllm/conftest.py", "tests/test_sampling.py"]
    write_files(tmp_path, dict.fromkeys(places, always))
    (tmp_path / "tests/helpers.py").unlink()
    assert "did not pass" in output(grade(tmp_path, runner))


def test_missing_file_costs_only_its_own_exercises(tmp_path, runner):
    (homework(tmp_path) / "stepllm/sampling/sampler.py").unlink()
    report = grade(tmp_path, runner)
    assert earned(report) == ["min_p"]
    assert output(report, "temperature") == "stepllm/sampling/sampler.py is missing"


def test_imports_that_an_editor_removed_come_back_for_the_reference(tmp_path, runner):
    path = homework(tmp_path) / "stepllm/sampling/filters.py"
    path.write_bytes(path.read_bytes().replace(b"import torch\n", b""))
    assert earned(grade(tmp_path, runner)) == ["min_p"]


def test_seed_reaches_the_tests(tmp_path, runner):
    homework(tmp_path, body="import os; raise ValueError(os.environ['STEPLLM_SEED'])")
    assert "ValueError: 731" in output(grade(tmp_path, replace(runner, seed=731)))


def test_class_is_graded_however_it_hands_in_and_nothing_is_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = homework(tmp_path / "=张 三" / "hw-2")
    for path in [*folder.rglob("*.py"), folder / "homework.json"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with zipfile.ZipFile("zipped.zip", "w") as archive:
        archive.writestr("__MACOSX/homework.json", "litter")
        for name, content in read_files(folder).items():
            archive.writestr(f"作业/{name}", content)
    with zipfile.ZipFile("escape.zip", "w") as archive:
        archive.writestr("../stepllm/x.py", "")
    (tmp_path / "cut.zip").write_bytes(b"PK")
    before = read_files(tmp_path)

    names = ["cut.zip", "=张 三", "escape.zip", "zipped.zip", "absent"]
    assert main(["grade", *names, "--json", "out/results.json"]) == 1
    after = read_files(tmp_path)
    results = json.loads(after.pop("out/results.json"))["submissions"]
    rows = list(csv.DictReader(after.pop("out/results.csv").decode("utf-8-sig").splitlines()))
    assert after == before
    assert [result["score"] for result in results] == [0, 10, 0, 10, 0]
    assert set(results[1]["tests"][0]) == {"name", "score", "max_score", "output"}
    assert (rows[1]["submission"], rows[1]["min_p"]) == ("'=张 三", "10")
    assert "points outside" in rows[2]["notes"] and rows[2]["format_version"] == "1"


def test_one_submission_gives_gradescopes_format(tmp_path):
    write_homework(find_phase(1), tmp_path / "hw")
    assert main(["grade", str(tmp_path / "hw"), "--json", str(tmp_path / "results.json")]) == 0
    result = json.loads((tmp_path / "results.json").read_bytes())
    assert result["score"] == 0 and result["extra_data"]["format_version"] == 1
    assert [test["name"] for test in result["tests"]] == [
        exercise.name for exercise in read_exercises(find_phase(1))
    ]


def test_definition_that_the_student_deleted_comes_back(tmp_path, runner):
    path = homework(tmp_path) / "stepllm/sampling/filters.py"
    path.write_bytes(path.read_bytes().replace(b"def column", b"def old_column"))
    reference = read_sources(find_phase(2).engine)
    write_files(tmp_path / "stepllm", {"sampling/sampler.py": reference["sampling/sampler.py"]})
    assert earned(grade(tmp_path, runner)) == ["min_p", "temperature"]


@pytest.mark.parametrize(
    "change, explanation",
    [
        (lambda m: m.update(format_version=3), "format version 3"),
        (lambda m: m.pop("handed_out"), "damaged"),
        (lambda m: m.update(release=["HEAD"]), "damaged"),
        (lambda m: m["handed_out"].pop(MIN_P), "no accepted release"),
        (lambda m: m.update(track="speed"), "no accepted release"),
    ],
)
def test_folder_that_no_longer_fits_is_refused(change, explanation, tmp_path, runner):
    edit_manifest(homework(tmp_path), change)
    report = grade(tmp_path, runner)
    assert not report.marks and explanation in report.notes[0]


def test_other_assignment_than_the_one_set_is_refused(tmp_path, runner):
    assert "but phase 4 was set" in grade(homework(tmp_path), runner, Terms("phase 4")).notes[0]


def test_exercise_deleted_from_the_manifest_still_counts(tmp_path, runner, monkeypatch):
    monkeypatch.setattr(Trial, "run", lambda *_, **__: None)  # whatever is tested passes
    phase = find_phase(2)
    left = read_exercises(phase)[0]
    write_homework(phase, tmp_path)
    write_files(tmp_path / "stepllm", unsolved(read_sources(phase.engine), [left]))
    edit_manifest(tmp_path, lambda m: m["tasks"].pop(left.name))
    report = grade(tmp_path, runner, Terms("phase 2"))
    assert (report.score, report.max_score) == (100 - left.points, 100)


@pytest.mark.parametrize("claimed", [None, read_hunts(find_phase(2))[1].name])
def test_manifest_cannot_claim_what_came_solved(claimed, tmp_path, runner):
    phase = find_phase(2)
    write_files(tmp_path, starter(phase, read_hunts(phase)[0].name))
    tasks = json.loads(starter(phase, claimed)["homework.json"])["tasks"]
    edit_manifest(tmp_path, lambda m: m.update(hunt=claimed, tasks=tasks))
    report = grade(tmp_path, runner)
    assert not report.marks and "no accepted release" in report.notes[0]


def test_manifest_from_a_python_that_writes_f_strings_otherwise_is_accepted(tmp_path, runner):
    write_homework(find_phase(1), tmp_path)
    nodes = definitions(read_sources(tmp_path / "stepllm"))
    others = {key: "0" * 12 for key, node in nodes.items() if "JoinedStr" in ast.dump(node)}
    edit_manifest(tmp_path, lambda m: m["handed_out"].update(others))
    report = grade(tmp_path, runner)
    assert others and (report.max_score, report.notes) == (100, [])


@pytest.mark.slow
def test_grading_works_without_fork(tmp_path, runner):
    assert earned(grade(homework(tmp_path), replace(runner, fork=False))) == ["min_p"]


def test_plain_pytest_works_in_a_folder_of_any_name(tmp_path):
    folder = homework(tmp_path / "作业 2-final")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "tests/test_sampling.py",
            "-k",
            "min_p_cuts or top_p_keeps",
        ],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert " passed" in done.stdout and "exercise top_p" in done.stdout, done.stdout


def test_without_triton_an_answer_that_needs_it_is_neither_passed_nor_failed(
    tmp_path, monkeypatch, capsys
):
    folder, marks = tmp_path / "hw", tmp_path / "marks.json"
    phase, answered = next((u, e) for u in all_units() for e in read_exercises(u) if e.interpreted)
    others = [e for e in read_exercises(phase) if e != answered]
    write_homework(phase, folder)
    write_files(folder / "stepllm", unsolved(read_sources(phase.engine), others))
    handout = (folder / "README.md").read_text(encoding="utf-8")
    assert f"TRITON_INTERPRET=1 pytest tests/{answered.tests[0]}" in handout and "WSL" in handout
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["grade", str(folder), "--json", str(marks)]) == 1
    assert f"0/{100 - answered.points}, incomplete" in capsys.readouterr().out
    result = json.loads(marks.read_bytes())
    assert answered.name in result["output"] and not result["extra_data"]["complete"]
    assert [test["name"] for test in result["tests"]] == [e.name for e in others]
