"""Finding the work in what was handed in. None of this runs any tests."""

import ast
import json
import zipfile
from functools import cache

import pytest

from course import CourseError
from course.grade.submission import find_engine, read_submission
from course.grade.verbatim import parse
from course.homework.source import replace_body
from course.homework.starter import read_sources, starter
from course.homework.tasks import read_hunts
from course.phases import find_phase, write_files

from .test_grade import GOOD_MIN_P, MIN_P

FILTERS = "sampling/filters.py"


@cache
def folder(prefix="", body=None, engine="stepllm", hunt=None):
    """The files of a phase 2 folder, with that body for `keep_min_p`."""
    if prefix or body or engine != "stepllm":
        files = dict(folder(hunt=hunt))
        if body:
            files[f"stepllm/{FILTERS}"] = replace_body(files[f"stepllm/{FILTERS}"], MIN_P, body)
        return {prefix + name.replace("stepllm", engine): text for name, text in files.items()}
    files = starter(find_phase(2), hunt)
    return {name: text for name, text in files.items() if name.endswith((".py", ".json"))}


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "untouched, prefix, engine",
    [
        ("hw/", "hw copy/", "stepllm"),
        ("hw/", "hw/hw copy/", "stepllm"),
        ("hw/original/", "hw/", "stepllm"),
        ("", "", "stepllm copy"),
        ("", "", "my_engine"),
        ("", "", "stepllm/stepllm"),
        ("", "", "solved/stepllm"),
    ],
)
def test_solved_copy_beside_a_starter_is_the_one_graded(untouched, prefix, engine, tmp_path):
    files = folder(untouched) | folder(prefix, GOOD_MIN_P, engine)
    submission = read_submission(zipped(tmp_path / "hw.zip", files))
    assert b"row.max()" in submission.engine[FILTERS]
    assert submission.notes[0].startswith(f"graded {prefix}{engine}/,")


def test_copies_with_different_work_are_refused_by_name(tmp_path):
    write_files(tmp_path, folder() | folder("a/", GOOD_MIN_P) | folder("b/c/", "if"))
    with pytest.raises(CourseError, match=r"different work in them \(a/stepllm/, b/c/stepllm/\)"):
        read_submission(tmp_path)


def test_copies_with_the_same_work_need_no_choice(tmp_path):
    crlf = {n: text.replace(b"\n", b"\r\n") for n, text in folder("b/", GOOD_MIN_P).items()}
    path = zipped(tmp_path / "hw.zip", folder("a/", GOOD_MIN_P) | crlf)
    assert read_submission(path).notes[0].startswith("graded a/stepllm/,")


def test_clone_of_the_course_does_not_compete_with_the_students_work(tmp_path):
    reference = read_sources(find_phase(2).engine)
    clone = {f"course/phase2/stepllm/{name}": text for name, text in reference.items()}
    path = zipped(tmp_path / "hw.zip", folder("", GOOD_MIN_P) | clone)
    assert b"row.max()" in read_submission(path).engine[FILTERS]


def test_in_a_hunt_any_edit_is_work(tmp_path):
    hunt = read_hunts(find_phase(2))[0].name
    files = folder(hunt=hunt) | folder("copy/", GOOD_MIN_P, hunt=hunt)
    assert b"row.max()" in read_submission(zipped(tmp_path / "hw.zip", files)).engine[FILTERS]


def test_zip_inside_a_zip_is_named_and_not_opened(tmp_path):
    inner = {"work/hw2.zip": zipped(tmp_path / "in.zip", folder("", GOOD_MIN_P)).read_bytes()}
    with pytest.raises(CourseError, match=r"archive \(work/hw2.zip\).*unpack it"):
        read_submission(zipped(tmp_path / "out.zip", inner))
    (note,) = read_submission(zipped(tmp_path / "out.zip", folder() | inner)).notes
    assert "work/hw2.zip" in note
    assert not read_submission(zipped(tmp_path / "out.zip", folder("", "pass") | inner)).notes


def test_engine_is_found_beside_any_manifest(tmp_path):
    for place, text in ("a", "old"), ("a/b", "new"):
        files = {"other.json": json.dumps({"given": "old"}), "stepllm/x.py": text}
        write_files(tmp_path / place, {name: text.encode() for name, text in files.items()})
    found = find_engine(tmp_path, "other.json", lambda m, e: e["x.py"].decode() == m["given"])
    assert found[:2] == ({"given": "old"}, {"x.py": b"new"}) and "a/b/stepllm/" in found[2][0]


@pytest.mark.parametrize("start, end", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
@pytest.mark.parametrize(
    "code",
    [
        "x = f\"{'a\u00a0b'}\"",
        "x = 'é', f\"{1:{'\u200b'}>4}\"",
        "x = (f\"{'\u00a0'}\"  # two lines\n  'b')",
        "x = {}\nx[f\"{'\u00a0'}\"] = 1",
        "def f(a=f\"{'\u3000'}\"):\n\treturn [*f'{\"\u00a0\"}', a]\nx = f()",
        "x = f'''{\"\"\"a\"b'c\nd\"\"\"}\\n'''",
        "x = " + " + ".join(["1"] * 600),
        "x = 0x" + "f" * 4000,
    ],
    ids=range(8),
)
def test_valid_python_is_written_out_with_the_same_meaning(code, start, end):
    source = start + code.encode().replace(b"\n", end)
    exec(source, theirs := {})
    exec(ast.unparse(parse(source)), ours := {})
    assert ours["x"] == theirs["x"]
