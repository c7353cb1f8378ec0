"""The docs and lessons point into vLLM, at the version that docs/map.md names.

That version's wheel is downloaded and read, never installed. This needs PyPI: it runs only if
STEPLLM_REQUIRE includes "pypi".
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

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("pypi" not in os.environ.get("STEPLLM_REQUIRE", ""), reason="needs PyPI"),
    pytest.mark.xdist_group("pointers"),  # one download
]

ROOT = Path(__file__).parent.parent
PAGES = "README.md", "docs/*.md", "*/README.md", "*/lesson.ipynb", "electives/lessons/*.ipynb"
# `vllm/a/folder/`, or `Class.method` and `function` in `vllm/a/file.py`
POINTER = re.compile(r"((?:`[\w.]+`,? (?:and )?)+in )?`(vllm/[^`]*)`")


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


def test_the_first_lesson_names_the_same_version_as_the_map(version):
    assert f"version {version}" in prose(ROOT / "phase0_basics" / "lesson.ipynb")


def test_every_path_exists(vllm):
    paths = [(page, path) for page, path, _ in pointers()]
    assert not [(page, path) for page, path in paths if not (vllm / path).exists()]
    assert len(paths) >= 100


def test_every_name_is_defined_in_the_file_beside_it(vllm):
    named = [(page, path, name) for page, path, names in pointers() for name in names]
    missing = []
    for page, path, name in named:
        source = (vllm / path).read_bytes() if (vllm / path).is_file() else b""
        if name not in definitions(ast.parse(source)):
            missing.append((page, path, name))
    assert not missing
    assert len(named) >= 12
