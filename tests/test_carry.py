import shlex
import shutil

import pytest

from course.__main__ import main
from course.phases import all_phases
from course.steps import all_steps

from .synthetic import commit

ENGINE = "stepllm/engine.py"
STORED = f"chapters/batching/{ENGINE}"
COPIES = [(0, ENGINE), (1, STORED), (1, ENGINE), (2, ENGINE)]
WEIGHTS = "stepllm/tiny/weights.bin"


@pytest.fixture
def course(course):
    course.commit()
    return course


@pytest.mark.parametrize("first", [0, 1, 2])
def test_an_edit_reaches_every_later_step_and_their_own_changes_survive(course, first):
    expected = [course.read(*copy) for copy in COPIES]
    expected[first:] = [text.replace("added", "queued") for text in expected[first:]]
    course.replace(*COPIES[first], "added", "queued")
    for _ in range(2):
        assert course.run("carry", str(COPIES[first][0])) == 0
        assert [course.read(*copy) for copy in COPIES] == expected


def test_a_newly_stored_version_is_no_edit_of_the_later_ones(course):
    course.write(1, "chapters/batching/stepllm/lookup.py", "def lookup(): ...\n")
    before = course.snapshot()
    assert course.run("carry", "1") == 0
    assert course.snapshot() == before


def test_a_fix_in_a_real_chapter_of_phase_3_reaches_every_later_step(tmp_path):
    for phase in all_phases():
        litter = shutil.ignore_patterns("__pycache__", "tiny*", "*.ipynb")
        shutil.copytree(phase.path, tmp_path / phase.name, ignore=litter)
    commit(tmp_path)
    steps = {step.name: step for step in all_steps(tmp_path)}
    before = {name: step.files() for name, step in steps.items()}
    file, old, new = "stepllm/model/llama.py", b"Llama decoder:", b"Llama decoder, mended:"
    path = steps["3-kv_cache"].folder / file
    path.write_bytes(path.read_bytes().replace(old, new))
    assert main(["carry", "3", "--root", str(tmp_path)]) == 0
    for name, step in steps.items():
        if step.phase.number >= 3:
            before[name][file] = before[name][file].replace(old, new)
            assert new in before[name][file]
        assert step.files() == before[name], name


def test_added_deleted_and_binary_files_are_carried_forward_only(course):
    course.write(1, "stepllm/kernels/new.py", "NEW = 1\n")
    course.write(1, WEIGHTS, b"\0\2")
    course.path(1, "tests/test_basics.py").unlink()
    for _ in range(2):
        assert course.run("carry", "phase1_second") == 0
        assert course.read(2, "stepllm/kernels/new.py") == "NEW = 1\n"
        assert [course.read(n, WEIGHTS) for n in (0, 2)] == ["\0\1", "\0\2"]
        assert not course.path(2, "tests/test_basics.py").exists()


def test_a_file_that_a_later_phase_dropped_stays_dropped(course):
    course.replace(1, "stepllm/lookup.py", "None", "0")
    assert course.run("carry", "1") == 0
    assert not course.path(2, "stepllm/lookup.py").exists()


def test_a_committed_edit_is_carried_from_an_older_base(course):
    course.replace(0, ENGINE, "added", "queued")
    course.commit()
    assert course.run("carry", "0", "--base", "HEAD~1", ENGINE) == 0
    assert "queued" in course.read(2, ENGINE)


@pytest.mark.parametrize("path", [ENGINE, f"phase0_first/{ENGINE}", "stepllm"])
def test_paths_restrict_what_is_carried(course, path):
    course.replace(0, ENGINE, "added", "queued")
    course.write(0, "tests/test_basics.py", "# unfinished\n")
    assert course.run("carry", "0", path) == 0
    assert "queued" in course.read(2, ENGINE)
    assert course.read(2, "tests/test_basics.py") == ""


def test_a_conflict_stops_and_the_printed_command_finishes_the_job(course, capsys):
    stored, second, third = (course.read(*copy) for copy in COPIES[1:])
    course.replace(0, ENGINE, "stepped", "fixed")
    course.write(0, WEIGHTS, b"\0\2")
    course.write(0, "stepllm/new.py", "NEW = 1\n")
    assert course.run("carry", "0") == 1
    message = capsys.readouterr().err
    assert f"phase1_second/{STORED}" in message and "line 13" in message
    assert all(word in course.read(1, STORED) for word in ("<<<<<<<", "batched", "fixed"))
    assert (course.read(1, ENGINE), course.read(2, ENGINE)) == (second, third)

    stopped = course.snapshot()
    assert course.run("carry", "0") == course.run("carry", "1") == 1
    assert course.snapshot() == stopped

    course.write(1, STORED, stored.replace("batched", "both"))
    resolved = course.snapshot()
    assert course.run("carry", "0") == 1
    assert course.snapshot() == resolved

    assert course.run(*shlex.split(message.splitlines()[-1])[3:]) == 1  # the next step edits it too
    course.write(1, ENGINE, second.replace("cached", "all three"))
    assert course.run(*shlex.split(capsys.readouterr().err.splitlines()[-1])[3:]) == 0
    assert course.read(2, ENGINE) == third.replace("cached", "all three")
    assert (course.read(2, WEIGHTS), course.read(2, "stepllm/new.py")) == ("\0\2", "NEW = 1\n")


def test_edits_that_cannot_be_merged_overwrite_nothing(course, capsys):
    course.path(1, ENGINE).unlink()
    course.write(1, WEIGHTS, b"\0\2")
    course.write(2, WEIGHTS, b"\0\3")
    before = course.snapshot()
    assert course.run("carry", "1") == 1
    assert capsys.readouterr().err.count("conflict in") == 2
    assert course.snapshot() == before


@pytest.mark.parametrize(
    "words", [["9"], ["0", "--base", "nowhere"], ["0", "stepllm/typo.py"], ["1", "--chapter", "no"]]
)
def test_a_mistake_is_named_in_one_line(course, capsys, words):
    assert course.run("carry", *words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words[-1] in line
