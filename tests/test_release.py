"""What people stored with earlier releases, tried on those very commits' files."""

import json
import shutil
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest

from course.__main__ import main
from course.git import git as course_git
from course.grade import Terms, grade
from course.grade.releases import PUBLISHED
from course.grade.runner import Runner
from course.grade.trial import Trial
from course.homework import write_homework
from course.homework.source import replace_body
from course.phases import ROOT, find_phase, read_files, write_files

from .synthetic import commit, git
from .test_grade import earned, edit_manifest

FLAT = "8f07b17"  # whose engine had no folders
# All the hunts that a release can write, by its own code and in one process.
HAND_OUT = """
import sys, pathlib
from course.homework import write_homework
from course.homework.tasks import read_hunts
from course.phases import find_phase
for number in map(int, sys.argv[1:]):
    phase = find_phase(number)
    for hunt in read_hunts(phase):
        write_homework(phase, pathlib.Path(f"out/{number}-{hunt.name}"), hunt.name)
"""

pytestmark = pytest.mark.xdist_group("release")
each_release = pytest.mark.parametrize("name", [release[:7] for release in PUBLISHED])


class Release:
    def __init__(self, name, root):
        archive = course_git("archive", "--format=zip", "-0", name)
        if archive is None:
            pytest.skip(f"this copy of the course has no commit {name}")
        zipfile.ZipFile(BytesIO(archive)).extractall(root)
        self.root = root

    def homework(self, folder, number, *words):
        command = [sys.executable, "-m", "course", "homework", str(number), *words, "--out", folder]
        subprocess.run(command, cwd=self.root, check=True, capture_output=True)
        return folder

    def solve(self, folder, number):
        write_files(folder / "stepllm", read_files(self.root / find_phase(number).name / "stepllm"))
        return folder


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {full[:7]: Release(full, tmp_path_factory.mktemp("release")) for full in PUBLISHED}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(tmp_path_factory.mktemp("scratch"))


@pytest.fixture
def tests_pass(monkeypatch):
    monkeypatch.setattr(Trial, "run", lambda *_, **__: None)


@each_release
@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=() if n == 1 else pytest.mark.slow) for n in range(9)]
)
def test_solved_homework_still_gets_full_marks(name, number, releases, tmp_path, runner):
    assert grade(releases[name].homework(tmp_path, number), runner).score == 0
    report = grade(releases[name].solve(tmp_path, number), runner, Terms(f"phase {number}"))
    assert report.score == report.max_score == 100, report


@each_release
def test_exercise_that_has_moved_to_the_electives_is_tested_as_it_was_set(
    name, releases, tmp_path, runner
):
    releases[name].homework(tmp_path, 7)
    tasks = json.loads((tmp_path / "homework.json").read_bytes())["tasks"]
    targets = {target: task for task in tasks for target in tasks[task]}
    (target,) = [target for target in targets if target.endswith("::look_up")]
    file = target.partition("::")[0]
    right = (releases[name].root / "phase7_optimizations/stepllm" / file).read_bytes()
    write_files(tmp_path / "stepllm", {file: right})
    report = grade(tmp_path, runner)
    assert targets[target] in earned(report) and report.max_score == 100, report
    assert [mark.name for mark in report.marks] == list(tasks) and name in report.notes[0]
    write_files(tmp_path / "stepllm", {file: replace_body(right, target, "pass")})
    assert targets[target] not in earned(grade(tmp_path, runner))


@pytest.mark.slow
@each_release
def test_every_hunt_is_scored_before_and_after_its_fix(name, releases, runner):
    release, numbers = releases[name], map(str, range(9))
    subprocess.run([sys.executable, "-c", HAND_OUT, *numbers], cwd=release.root, check=True)
    assert (folders := sorted(release.root.glob("out/*")))
    for folder in folders:
        (mark,) = grade(folder, runner).marks
        assert mark.score == 0 and "did not pass" in mark.output, folder.name
        assert grade(release.solve(folder, folder.name[0]), runner).score == 10, folder.name


def test_old_hunt_is_scored_with_a_private_test_that_fits_its_release(releases, tmp_path, capsys):
    folder = releases[FLAT].homework(tmp_path / "hw", 5, "--bug", "stale_hits")
    write_files(tmp_path / "private", {"test_a.py": b"def test():\n    import stepllm.scheduler"})
    words = ["grade", str(folder), "--phase", "5", "--bug", "stale_hits"]
    assert main(words) == 0 and "did not pass" in capsys.readouterr().out
    releases[FLAT].solve(folder, 5)
    assert main([*words, "--private", str(tmp_path / "private"), "--release", FLAT]) == 0
    assert "stale_hits: 10/10" in capsys.readouterr().out


def test_a_class_may_mix_releases_unless_one_is_named(releases, tmp_path, tests_pass, capsys):
    folders = [
        release.solve(release.homework(tmp_path / n, 2), 2) for n, release in releases.items()
    ]
    write_homework(find_phase(2), tmp_path / "now")
    words = ["grade", *map(str, folders), str(tmp_path / "now"), "--phase", "2"]
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert printed.count("phase 2: 100/100") == 2 and f"graded by release {FLAT}" in printed
    assert main([*words, "--release", "HEAD"]) == 1
    printed = capsys.readouterr().out
    assert f"{FLAT}: not graded" in printed and "now: phase 2: 0/100" in printed
    assert main([*words, "--release=--all"]) == 1 and "neither a commit" in capsys.readouterr().err


@each_release
def test_old_manifest_in_a_new_folder_does_not_bring_the_old_tests(
    name, releases, tmp_path, runner
):
    write_homework(find_phase(6), tmp_path / "now")
    as_set = grade(tmp_path / "now", runner)
    shutil.copy(releases[name].homework(tmp_path / "then", 6) / "homework.json", tmp_path / "now")
    assert grade(tmp_path / "now", runner) == as_set


def test_a_file_that_the_student_lost_or_broke_is_still_reported(releases, tmp_path, runner):
    releases[FLAT].homework(tmp_path, 2)
    (tmp_path / "stepllm/sampler.py").unlink()
    (tmp_path / "stepllm/filters.py").write_text("\n\nif", encoding="utf-8")
    notes = " ".join(grade(tmp_path, runner).notes)
    assert "sampler.py is missing" in notes and "filters.py, line 3: syntax error" in notes


@pytest.fixture
def own_course(tmp_path):
    """An instructor's copy of phase 1 and the tools, with no history, and a way to run them."""
    root = tmp_path / "own"
    for name in "course", "scripts", "phase1_naive":
        write_files(root / name, read_files(ROOT / name))
    shutil.copy(ROOT / "requirements.txt", root)

    def run(*words):
        command = [sys.executable, "-m", "course", *map(str, words)]
        done = subprocess.run(command, cwd=root, capture_output=True, encoding="utf-8")
        return done.stdout + done.stderr

    return root, run


def test_copy_without_history_grades_its_own_folders_and_says_what_others_need(
    own_course, releases, tmp_path
):
    _, run = own_course
    assert "no commit holds" in run("homework", 1, "--out", tmp_path / "now")
    old = releases[FLAT].homework(tmp_path / "then", 1)
    printed = run("grade", tmp_path / "now", old)
    assert "now: phase 1: 0/100" in printed and "git fetch --unshallow" in printed
    assert "then: phase 1: 0/100" in run("grade", old, "--release", releases[FLAT].root)


def test_instructors_own_commit_counts_for_marks_only_once_it_is_named(own_course, tmp_path):
    (root, run), folder = own_course, tmp_path / "hw"
    commit(root)
    assert "warning" not in run("homework", 1, "--out", folder)
    first = git(root, "rev-parse", "HEAD").decode().strip()
    (root / "phase1_naive/stepllm/later.py").write_text("LATER = 1\n", encoding="utf-8")
    assert "no commit holds" in run("homework", 1, "--out", tmp_path / "other")
    assert f"graded by release {first[:7]}" in run("grade", folder)
    assert f"add --release {first[:7]}" in run("grade", folder, "--phase", 1)
    assert "phase 1: 0/100" in run("grade", folder, "--phase", 1, "--release", first[:7])

    git(root, "commit", "--amend", "-m", "A commit that leaves the first out of the history")
    assert "not graded" in run("grade", folder)
    edit_manifest(folder, lambda manifest: manifest.update(release="HEAD"))
    assert "not graded" in run("grade", folder)


SEEDED = """
import json
from phase5_paged.stepllm import LLM, SamplingParams
settings = [{}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.8, "min_p": 0.01}, {"n": 3}]
settings += [{"repetition_penalty": 1.3, "presence_penalty": 0.5, "top_k": 50}, {"seed": None}]
params = [
    SamplingParams(**{"seed": seed, "temperature": 1.5, "max_tokens": 24} | options)
    for seed in range(4)
    for options in settings
]
results = LLM().generate(["Once upon a time"] * len(params), params, use_tqdm=False)
seeded = [result for result, p in zip(results, params) if p.seed is not None]
print(json.dumps([output.token_ids for result in seeded for output in result.outputs]))
"""


def test_seeded_requests_keep_their_tokens_beside_unseeded_ones(releases):
    then, now = (
        json.loads(subprocess.check_output([sys.executable, "-c", SEEDED], cwd=folder))
        for folder in (releases[FLAT].root, ROOT)
    )
    assert now == then and len(now) == 28
