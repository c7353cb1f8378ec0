import subprocess
import sys

import pytest

from course.phases import ROOT

from .synthetic import chapters


@pytest.fixture
def diff(course, capsys):
    def run(*words):
        assert course.run("diff", *words) == 0
        return capsys.readouterr().out

    return run


def test_the_diff_shows_edited_added_and_removed_files(diff):
    second = diff("1")
    assert '-        return "stepped"\n+        return "batched"\n' in second
    assert "--- /dev/null\n+++ phase1_second/stepllm/cache.py\n@@ -0,0 +1,2 @@\n" in second
    assert "weights.bin" not in second
    assert "+++ /dev/null\n@@ -1,2 +0,0 @@\n-def lookup():" in diff("phase2_third/")


def test_the_most_specific_claim_decides_a_definitions_chapter(course, diff):
    course.replace(1, "stepllm/engine.py", "added", "queued")
    step = ["engine.py::Engine.step"]
    course.write(1, "chapters.toml", chapters(broad=["engine.py::Engine"], one=step, two=step))
    broad, narrow = diff("1", "--chapter", "broad"), diff("1", "--chapter", "one")
    assert "queued" in broad and "batched" not in broad
    assert "@@ -12,2 +12,2 @@ Engine.step" in narrow and "queued" not in narrow
    assert diff("1", "--chapter", "two") == narrow


def test_a_binary_file_is_only_named(diff):
    assert diff("0").endswith("/dev/null and phase0_first/stepllm/tiny/weights.bin differ\n")


def test_stat_counts_lines(diff):
    assert diff("1", "--stat").endswith("2 files, +3 -1 lines\n")


def test_colour_is_for_terminals(diff, monkeypatch):
    assert "\x1b" not in diff("1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[32m+def lookup():" in diff("1")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("chapters.toml", chapters(other=[]), "no chapter 'cache': it has other"),
        ("chapters.toml", "[[chapter", "phase1_second/chapters.toml"),
        ("chapters.toml", chapters(cache="cache.py"), "list of strings"),
        ("stepllm/cache.py", "def (", "cache.py:1"),
    ],
)
def test_a_mistake_is_named_in_one_line(course, capsys, file, content, cause):
    course.write(1, file, content)
    assert course.run("diff", "1", "--chapter", "cache") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_an_unknown_command_is_named_in_one_line(course, capsys):
    with pytest.raises(SystemExit, match="2"):
        course.run("dif")
    (line,) = capsys.readouterr().err.splitlines()
    assert "'dif'" in line


def test_reading_a_diff_does_not_load_torch(course):
    command = [sys.executable, "-X", "importtime", "-m", "course", "diff", "1", "--root"]
    result = subprocess.run([*command, course.root], cwd=ROOT, capture_output=True, check=True)
    assert b"difflib" in result.stderr and b"torch" not in result.stderr
