import graphlib
from collections import defaultdict
from contextlib import suppress

import pytest

from course import drift
from course.drift import find_problems
from course.layout import imports
from course.phases import ROOT, all_phases, find_phase

from .synthetic import chapters

ENGINE = "stepllm/engine.py"
STORED = f"chapters/batching/{ENGINE}"


def problems(course, number):
    return "\n".join(find_problems(find_phase(number, course.root)))


@pytest.mark.parametrize("phase", all_phases(), ids=lambda phase: phase.name)
def test_the_phase_has_not_drifted(phase):
    if found := find_problems(phase):
        pytest.fail("\n".join(found), pytrace=False)


def test_the_phases_are_numbered_from_zero_without_a_gap():
    numbers = [phase.number for phase in all_phases()]
    assert numbers and numbers == list(range(len(numbers)))


def test_the_tools_do_not_import_each_other_in_a_circle():
    """Neither two modules, nor two packages by way of any of their modules."""
    files = [path.relative_to(ROOT) for path in (ROOT / "course").rglob("*.py")]
    places = {path.with_suffix("").parts: path for path in files}
    uses = defaultdict(set)
    for here, path in places.items():
        for name in imports(path.as_posix(), (ROOT / path).read_bytes()):
            parts = tuple(name.split("."))
            candidates = parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__")
            there = next((place for place in candidates if place in places), here)
            for depth in range(1, min(len(here), len(there)) + 1):
                if here[:depth] != there[:depth]:  # the two are side by side in one folder
                    uses[here[:depth]].add(there[:depth])
                    break
    assert ("course", "capstone") in uses["course", "grade"]
    graphlib.TopologicalSorter(uses).prepare()  # raises an error that names the circle


def test_a_course_that_keeps_the_rules_passes(course):
    course.write(1, "stepllm/__pycache__/engine.pyc", b"\0")
    course.replace(1, "chapters.toml", "title =", "unknown_key = 1\ntitle =")
    assert [problems(course, number) for number in range(3)] == ["", "", ""]


@pytest.mark.parametrize("file", ["stepllm/tiny/weights.bin", "stepllm/new.py", "tests/helpers.py"])
def test_a_change_that_no_chapter_lists_is_named(course, file):
    course.write(1, file, "NEW = 1\n")
    assert problems(course, 1).startswith(f"chapter cache: {file} differs from the step before")


def test_a_file_that_is_listed_but_unchanged_is_named(course):
    course.write(1, STORED, course.read(0, ENGINE))
    assert problems(course, 1).endswith(
        "lists stepllm/engine.py, which is the same in the step before"
    )


def test_a_file_that_two_chapters_list_needs_its_earlier_version(course):
    course.path(1, STORED).unlink()
    assert problems(course, 1).startswith("chapter cache: it lists stepllm/engine.py")


@pytest.mark.parametrize("file", ["batching/stepllm/lookup.py", "cache/stepllm/engine.py"])
def test_a_stored_file_that_no_step_uses_is_named(course, file):
    course.write(1, f"chapters/{file}", "")
    assert problems(course, 1).startswith(f"chapters/{file} is stored")


def test_every_chapter_has_its_test_file(course):
    course.path(1, "tests/test_cache.py").unlink()
    assert "chapter cache: it does not bring tests/test_cache.py" in problems(course, 1)


def test_a_test_file_is_dropped_only_on_purpose(course):
    course.path(2, "tests/test_cache.py").unlink()
    assert "tests/test_cache.py differs" in problems(course, 2)
    course.replace(2, "chapters.toml", "files = [", "files = ['tests/test_cache.py', ")
    assert problems(course, 2) == ""


@pytest.mark.parametrize(("lines", "allowed"), [(599, True), (600, False)])
def test_a_chapter_adds_at_most_600_lines(course, lines, allowed):
    course.write(1, "stepllm/lookup.py", "X = 1\n" * lines)  # and one more in engine.py
    assert ("adds 601 lines" not in problems(course, 1)) == allowed


def test_a_phase_is_short_and_compiles_nothing_but_the_electives_may(course, monkeypatch):
    monkeypatch.setattr(drift, "MAX_ADDED_BY_PHASE", {"2": 1})
    monkeypatch.setattr(drift, "MAX_ENGINE_LINES", 13)
    assert problems(course, 2) == ""
    course.replace(2, ENGINE, "LIMIT", "from numba import njit\nLIMIT")
    added, whole, numba = problems(course, 2).splitlines()
    assert "adds 2 lines" in added and "has 14 lines" in whole and "imports numba" in numba
    course.path(2, "").rename(course.root / "electives")
    assert problems(course, "electives") == ""


def test_where_there_are_tracks_a_chapter_has_one_unless_it_is_plumbing(course):
    tracks = '[[track]]\nname = "a"\ntitle = ""\nextension = ""\n'
    text = course.read(2, "chapters.toml")
    good = "track = 'a'\n", "plumbing = true\n"
    for keys in *good, "", "track = 'b'\n", "".join(good):
        course.write(2, "chapters.toml", text + keys + tracks)
        assert ("its track is" in problems(course, 2)) == (keys not in good)


@pytest.mark.parametrize(
    ("opening", "code", "complaint"),
    [
        ("May import: engine.", "from ..engine import LIMIT", None),
        ("Lives here.", "", 'has no line "May import: ..."'),
        ("May import: nothing.", "from .. import engine", "scheduling/ imports engine"),
        ("May import: engine, server.", "", "names server, which this step does not have"),
        ("May import: lookup.", "from ..lookup import lookup", "torch, but reaches it through"),
        ("May import: nothing.", "def f():\n    import torch.nn", "must do without torch"),
        ("May import: loop.", "from ..loop import x", "in a circle"),
    ],
)
def test_a_folder_imports_only_what_it_says(course, opening, code, complaint):
    files = {"scheduling/__init__.py": f'"""A folder.\n\n{opening}\n"""', "scheduling/a.py": code}
    files |= {"lookup.py": "from torch import Tensor", "loop.py": "from .scheduling.a import x"}
    for name, text in files.items():
        course.write(1, f"stepllm/{name}", text + "\n")
    course.write(1, "chapters.toml", chapters(batching=["engine.py"], cache=["engine.py", *files]))
    assert complaint in problems(course, 1) if complaint else problems(course, 1) == ""


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("stepllm/lookup.py", "# As in Phase 3.", "mentions a phase"),
        ("stepllm/lookup.py", "import transformers", "imports transformers"),
        ("stepllm/lookup.py", "def f():\n    from openai.types import X", "imports openai"),
        ("stepllm/lookup.py", "from stepllm import engine", "imports stepllm"),
        ("stepllm/lookup.py", "from .. import figures", "outside its package"),
        (STORED, "from .. import figures", "outside its package"),
        (STORED, "# As in the next phase.", "mentions a phase"),
        ("tests/test_cache.py", "from ...other import x", "outside its package"),
        ("tests/test_cache.py", "import phase0_first.stepllm", "imports phase0_first"),
        ("__main__.py", "from course import ladder", "imports course"),
        ("__main__.py", "import sys\nsys.path.append('..')", "touches sys.path"),
    ],
)
def test_a_phase_may_not_reach_outside_itself(course, file, line, complaint):
    course.write(1, file, line + "\n")
    assert complaint in problems(course, 1)


def test_tests_may_import_their_engine_and_its_oracle(course):
    course.write(1, "tests/test_cache.py", "import transformers\nfrom ..stepllm import engine\n")
    assert problems(course, 1) == ""


def test_a_symlink_is_refused(course):
    with suppress(OSError):
        course.path(1, "shared.py").symlink_to(course.path(0, ENGINE))
    if not course.path(1, "shared.py").is_symlink():
        pytest.skip("this account may not create symlinks")
    assert problems(course, 1) == "shared.py is a symlink"
