"""The docs and lessons point into vLLM, at the version that docs/map.md names.

That version's wheel is downloaded and read, never installed. The tests that need it run only if
STEPLLM_REQUIRE includes "pypi". Names that are said to be in our own files are checked always.
"""

import ast
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("pointers")  # one download


def needs_pypi(test):
    missing = "pypi" not in os.environ.get("STEPLLM_REQUIRE", "")
    return pytest.mark.slow(pytest.mark.skipif(missing, reason="needs PyPI")(test))


ROOT = Path(__file__).parent.parent
PAGES = "README.md", "docs/*.md", "*/README.md", "*/lesson.ipynb", "electives/lessons/*.ipynb"
# `vllm/a/folder/`, or `Class.method` and `function` in `vllm/a/file.py`
POINTER = re.compile(r"((?:`[\w.]+`,? (?:and )?)+in )?`(vllm/[^`]*)`")
# `Class.method` and `function` in [file.py](../a/file.py)
OURS = re.compile(r"((?:`[\w.]+`,? (?:and )?)+)in \[[\w./]+\]\(([\w./]+\.py)\)")
CHAPTER = ROOT / "docs" / "vllm.md"


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        text = " ".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return " ".join(text.split())


def pointers():
    """Each is a page of ours, a path in vLLM, and the names that are said to be there."""
    return [
        (page.relative_to(ROOT).as_posix(), path, re.findall(r"`(.+?)`", names))
        for pattern in PAGES
        for page in sorted(ROOT.glob(pattern))
        for names, path in POINTER.findall(prose(page))
    ]


def definitions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name
            yield from definitions(child, f"{prefix}{child.name}.")


@pytest.fixture(scope="module")
def version():
    (version,) = re.findall(r"\*\*vLLM ([\d.]+)\*\*", prose(ROOT / "docs" / "map.md"))
    return version


@pytest.fixture(scope="module")
def vllm(version, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    target = ["--platform", "manylinux_2_28_x86_64", "--python-version", "3.12"]  # on any machine
    subprocess.run([*download, *target, f"vllm=={version}"], cwd=folder, check=True, timeout=600)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        yield zipfile.Path(archive)
    wheel.unlink()


def test_the_first_lesson_and_the_last_chapter_name_the_same_version_as_the_map(version):
    assert f"version {version}" in prose(ROOT / "phase0_basics" / "lesson.ipynb")
    assert set(re.findall(r"(?i)vllm\W+(\d+\.\d+\.\d+)", prose(CHAPTER))) == {version}


def test_every_name_is_defined_in_our_file_that_is_linked_beside_it():
    named = [
        (page.parent / path, name)
        for page in sorted(ROOT.glob("docs/*.md"))
        for names, path in OURS.findall(prose(page))
        for name in re.findall(r"`(.+?)`", names)
    ]
    assert not [
        (p, name) for p, name in named if name not in definitions(ast.parse(p.read_bytes()))
    ]
    assert len(named) >= 12


def test_the_last_chapter_counts_our_schedulers_lines():
    lines = (ROOT / "phase8_serving/stepllm/scheduling/scheduler.py").read_bytes().splitlines()
    assert f"Our scheduler's file has {len(lines)} lines" in prose(CHAPTER)


@needs_pypi
def test_the_last_chapter_counts_the_lines_of_vllms_scheduler(vllm):
    source = (vllm / "vllm/v1/core/sched/scheduler.py").read_bytes()
    (method,) = [n for n in ast.walk(ast.parse(source)) if getattr(n, "name", "") == "schedule"]
    lines, own = len(source.splitlines()), method.end_lineno - method.lineno + 1
    assert f"has {lines:,}, and its `schedule` method alone has {own:,}," in prose(CHAPTER)


@needs_pypi
def test_every_path_exists(vllm):
    paths = [(page, path) for page, path, _ in pointers()]
    assert not [(page, path) for page, path in paths if not (vllm / path).exists()]
    assert len(paths) >= 100


@needs_pypi
def test_every_name_is_defined_in_the_file_beside_it(vllm):
    named = [(page, path, name) for page, path, names in pointers() for name in names]
    missing = []
    for page, path, name in named:
        source = (vllm / path).read_bytes() if (vllm / path).is_file() else b""
        if name not in definitions(ast.parse(source)):
            missing.append((page, path, name))
    assert not missing
    assert len(named) >= 12
