import shlex

import pytest

ENGINE = "stepllm/engine.py"
WEIGHTS = "stepllm/tiny/weights.bin"


@pytest.fixture
def course(course):
    course.commit()
    return course


def test_an_edit_reaches_every_later_phase_and_their_own_changes_survive(course):
    expected = [course.read(n, ENGINE).replace("added", "queued") for n in range(3)]
    course.replace(0, ENGINE, "added", "queued")
    for _ in range(2):
        assert course.run("carry", "0") == 0
        assert [course.read(n, ENGINE) for n in range(3)] == expected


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
    course.replace(1, "stepllm/cache.py", "None", "0")
    assert course.run("carry", "1") == 0
    assert not course.path(2, "stepllm/cache.py").exists()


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
    second, third = course.read(1, ENGINE), course.read(2, ENGINE)
    course.replace(0, ENGINE, "stepped", "fixed")
    course.write(0, WEIGHTS, b"\0\2")
    assert course.run("carry", "0") == 1
    message = capsys.readouterr().err
    assert f"phase1_second/{ENGINE}" in message and "line 13" in message
    assert all(word in course.read(1, ENGINE) for word in ("<<<<<<<", "batched", "fixed"))
    assert course.read(2, ENGINE) == third

    stopped = course.snapshot()
    assert course.run("carry", "0") == course.run("carry", "1") == 1
    assert course.snapshot() == stopped

    course.write(1, ENGINE, second.replace("batched", "both"))
    resolved = course.snapshot()
    assert course.run("carry", "0") == 1
    assert course.snapshot() == resolved

    assert course.run(*shlex.split(message.splitlines()[-1])[3:]) == 0
    assert course.read(2, ENGINE) == third.replace("batched", "both")
    assert course.read(2, WEIGHTS) == "\0\2"


def test_edits_that_cannot_be_merged_overwrite_nothing(course, capsys):
    course.path(0, ENGINE).unlink()
    course.write(0, WEIGHTS, b"\0\2")
    course.write(1, WEIGHTS, b"\0\3")
    before = course.snapshot()
    assert course.run("carry", "0") == 1
    assert capsys.readouterr().err.count("conflict in") == 2
    assert course.snapshot() == before


@pytest.mark.parametrize("words", [["9"], ["0", "--base", "nowhere"], ["0", "stepllm/typo.py"]])
def test_a_mistake_is_named_in_one_line(course, capsys, words):
    assert course.run("carry", *words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words[-1] in line
