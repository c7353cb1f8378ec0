import io
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from course.__main__ import main
from course.phases import ROOT, all_phases, is_binary, read_files
from course.steps import all_steps

from .synthetic import chapters, git


@pytest.fixture
def diff(course, capsys):
    def run(*words):
        assert course.run("diff", *words) == 0
        return capsys.readouterr().out

    return run


def test_the_diff_shows_edited_added_and_removed_files(diff):
    second = diff("1")
    assert '-        return "stepped"\n+        return "cached"\n' in second
    assert "--- /dev/null\n+++ b/stepllm/lookup.py\n@@ -0,0 +1,2 @@\n" in second
    assert "weights.bin" not in second
    assert "+++ /dev/null\n@@ -1,2 +0,0 @@\n-def lookup():" in diff("phase2_third/")


def test_a_chapter_is_compared_with_the_step_before_and_knows_nothing_of_the_next(diff):
    first, second = diff("1", "--chapter", "batching"), diff("1", "--chapter", "cache")
    assert '-        return "stepped"\n+        return "batched"\n' in first
    assert "cache" not in first and "lookup" not in first
    assert '-        return "batched"\n+        return "cached"\n' in second
    assert "@@ -10,4 +10,4 @@ Engine.step" in second


def test_a_diff_opens_with_what_to_look_for_and_follows_the_chapters_order_of_files(diff):
    text = diff("1", "--chapter", "cache")
    assert text.index("Look at cache.") < text.index("lookup.py") < text.index("engine.py")


def test_a_binary_file_is_only_named(diff):
    assert diff("0").count("weights.bin") == 1 and "\0" not in diff("0")


def test_stat_counts_lines(diff):
    assert diff("1", "--stat").endswith("2 files, +3 -1 lines\n")
    assert diff("1", "--chapter", "batching", "--stat").endswith("1 file, +1 -1 lines\n")


def test_colour_is_for_terminals(diff, monkeypatch):
    assert "\x1b" not in diff("1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[32m+def lookup():" in diff("1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (chapters(other=[]), "no chapter 'cache': it has other"),
        ("[[chapter", "phase1_second/chapters.toml"),
        (chapters(cache=[]).replace("files", "file"), "list of `files`"),
        (chapters(cache=[]) * 2, "two chapters are named 'cache'"),
    ],
)
def test_a_mistake_is_named_in_one_line(course, capsys, content, cause):
    course.write(1, "chapters.toml", content)
    assert course.run("diff", "1", "--chapter", "cache") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", ["diff", "checkout", "carry"])
def test_a_chapter_that_lives_elsewhere_is_pointed_to(course, capsys, command):
    course.path(2, "").rename(course.root / "electives")
    course.commit()
    assert course.run(command, "1", "--chapter", "limit") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"`python -m course {command} electives --chapter limit`")


def test_code_that_is_half_written_can_be_compared(course, diff):
    course.replace(1, "stepllm/engine.py", '"cached"', "(")
    assert "+        return (\n" in diff("1")


def test_an_unknown_command_is_named_in_one_line(course, capsys):
    with pytest.raises(SystemExit, match="2"):
        course.run("dif")
    (line,) = capsys.readouterr().err.splitlines()
    assert "'dif'" in line


def test_reading_a_diff_does_not_load_torch(course):
    command = [sys.executable, "-X", "importtime", "-m", "course", "diff", "1", "--root"]
    result = subprocess.run([*command, course.root], cwd=ROOT, capture_output=True, check=True)
    assert b"difflib" in result.stderr and b"torch" not in result.stderr


def text_files(files):
    return {name: content for name, content in files.items() if not is_binary(content)}


@pytest.fixture(scope="module")
def patches():
    printed = {step: io.StringIO() for step in all_steps()}
    for step, text in printed.items():
        with redirect_stdout(text):
            assert main(["diff", step.phase.key, "--chapter", step.chapter.name]) == 0
    return {step: text.getvalue().encode() for step, text in printed.items()}


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--fuzz=0"]], ids=str)
def test_the_real_chapters_patches_build_every_phase_byte_for_byte(tool, patches, tmp_path):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    git(tmp_path, "init")
    git(tmp_path, "config", "core.autocrlf", "false")
    for step, patch in patches.items():
        subprocess.run(tool, input=patch, cwd=tmp_path, check=True, capture_output=True)
        if step.is_last:
            assert read_files(tmp_path / "stepllm") == text_files(read_files(step.phase.engine))


@pytest.mark.parametrize("step", all_steps(), ids=lambda step: step.name)
def test_a_real_chapter_says_what_to_look_for_in_two_or_three_sentences(step):
    assert len(re.findall(r"[.?](?: |$)", step.chapter.look_for)) in (2, 3)


def test_the_readme_counts_the_lines_that_the_diffs_have(capsys):
    def counts(phase):
        assert main(["diff", phase, "--stat"]) == 0
        added, removed = re.search(r"\+(\d+) -(\d+) lines", capsys.readouterr().out).groups()
        return f"+{int(added):,}" + (f" −{int(removed):,}" if int(removed) else "")

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for phase in all_phases():
        row = rf"^\| \[{phase.key}\b.*\| (\+[\d,]+(?: −[\d,]+)?) \|"
        assert re.findall(row, readme, re.MULTILINE | re.IGNORECASE) in ([], [counts(phase.name)])
