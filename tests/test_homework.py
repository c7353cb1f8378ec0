"""The student's folder holds all that is needed, and no answer."""

import ast
import json
import re

import pytest

from course.__main__ import main
from course.chapters import all_units, read_tracks, taught_in
from course.homework.source import digest, find_function, stub
from course.homework.starter import read_sources, starter
from course.homework.tasks import read_exercises, read_extension, read_hunts, read_questions
from course.phases import find_phase

PHASES = all_units()
each_phase = pytest.mark.parametrize(
    "phase", PHASES, ids=lambda p: f"{p.name}-{p.track}".strip("-")
)


@each_phase
def test_every_chapter_has_an_exercise_and_every_phase_its_written_work(phase):
    exercises = read_exercises(phase)
    assert {e.chapter for e in exercises} == {chapter.name for chapter in taught_in(phase)}
    assert sum(e.points for e in exercises) == 100
    assert sum(e.cpu_seconds for e in exercises) <= 110, "grading must take under two minutes"
    names, targets = [e.name for e in exercises], [t for e in exercises for t in e.targets]
    assert len(set(names)) == len(names) and len(set(targets)) == len(targets)
    assert all(len(e.hints) == 3 and not e.needs for e in exercises)
    assert read_questions(phase) and all(question.rubric for question in read_questions(phase))
    assert read_extension(phase)
    assert len(read_hunts(phase)) >= (2 if phase.number >= 2 else 0)


def test_all_the_homework_of_the_electives_is_in_some_track():
    whole, tracks = find_phase("electives"), [unit for unit in PHASES if unit.track]
    for read in read_exercises, read_questions, read_hunts:
        assert sum(len(read(track)) for track in tracks) == len(read(whole))


def test_a_track_is_set_and_graded_alone(tmp_path, capsys):
    *_, other, track = PHASES
    assert main(["homework", "electives", "--track", track.track, "--out", str(tmp_path)]) == 0
    handout = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert f"electives/lessons/{track.track}.ipynb" in handout
    assert read_extension(track).strip() in handout
    code = b"".join(read_sources(tmp_path / "stepllm").values()).decode(errors="ignore")
    stubbed = set(re.findall(r"exercise (\w+): see README", code))
    assert stubbed == {exercise.name for exercise in read_exercises(track)}
    grade = ["grade", str(tmp_path), "--phase", "electives", "--track"]
    assert main([*grade, track.track]) == 0
    assert f"electives, track {track.track}: 0/100" in capsys.readouterr().out
    assert main([*grade, other.track]) == 1
    assert f"but electives, track {other.track} was set" in capsys.readouterr().out


def test_a_mistake_about_a_track_is_answered_with_what_to_type(capsys):
    track, names = PHASES[-1], ", ".join(read_tracks(PHASES[-1]))
    hunt, exercise = read_hunts(track)[0].name, read_exercises(track)[0].name
    for words, advice in {
        "homework electives": names,
        "homework electives --track nope": names,
        "grade . --phase electives": names,
        "homework 4 --track speed": "leave out --track",
        f"homework 7 --bug {hunt}": f"homework electives --track {track.track} --bug {hunt}`",
        f"mutants 7 --exercise {exercise}": f"mutants electives --exercise {exercise}`",
    }.items():
        assert main(words.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert advice in line


@each_phase
def test_starter_has_stubs_their_tests_and_nothing_that_tells(phase):
    files = starter(phase)
    assert not any(name.endswith((".toml", ".ipynb", ".pyc")) for name in files)
    assert not any(name.endswith(".py") and "/" not in name for name in files)
    for exercise in read_exercises(phase):
        for target in exercise.targets:
            function = find_function(files["stepllm/" + target.partition("::")[0]], target)
            _, only = function.body
            assert f"NotImplementedError('exercise {exercise.name}:" in ast.unparse(only)
        assert all(hint in files["README.md"].decode() for hint in exercise.hints)
    for task in [*read_exercises(phase), *read_hunts(phase)]:
        for file, _, name in (test.partition("::") for test in task.tests):
            assert f"def {name}".encode() in files[f"tests/{file}"]
    pages = (files["README.md"] + files["ANSWERS.md"]).decode()
    assert not any(item in pages for q in read_questions(phase) for item in q.rubric)


@each_phase
def test_every_question_measures_something_that_varies_with_the_seed(phase):
    for versions in zip(*(read_questions(phase, seed) for seed in range(30)), strict=True):
        assert len({q.text for q in versions}) >= 6 and len({q.script for q in versions}) >= 6
        assert not any("$" in q.text + q.script + "".join(q.rubric) for q in versions)


def code(source):
    """Without its comments and docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)


@each_phase
def test_hunt_changes_one_function_and_does_not_say_which(phase):
    reference = read_sources(phase.engine)
    for hunt in read_hunts(phase):
        files, (file, name) = starter(phase, hunt.name), hunt.target.split("::")
        changed = [n for n in reference if files[f"stepllm/{n}"] != reference[n]]
        assert [n for n in changed if code(files[f"stepllm/{n}"]) != code(reference[n])] == [file]
        assert b"from stepllm" in files["symptom.py"] and b"symptom.py" in files["README.md"]
        assert name.rpartition(".")[2] + "(" not in hunt.show
        planted = find_function(files[f"stepllm/{file}"], hunt.target)
        assert digest(planted) != digest(find_function(reference[file], hunt.target))
        assert file not in files["README.md"].decode()
        assert name not in json.dumps(json.loads(files["homework.json"])["tasks"])


def test_stub_keeps_decorators_and_a_long_signature_and_drops_the_comments():
    head = b"@triton.jit\ndef kernel(\n    x,  # [n]\n):\n"
    source = head + b"    # the trick\n    return x\n\n\nAFTER = 1\n"
    stubbed = stub(source, "k.py::kernel", 'Split at "\\n"', "name")
    assert stubbed.startswith(head) and stubbed.endswith(b"\n\n\nAFTER = 1\n")
    assert b"trick" not in stubbed
    assert ast.get_docstring(find_function(stubbed, "k.py::kernel")).strip() == 'Split at "\\n"'


def test_folder_with_files_is_left_alone(tmp_path, capsys):
    assert main(["homework", "1", "--out", str(tmp_path)]) == 0
    (tmp_path / "README.md").write_text("mine", encoding="utf-8")
    assert main(["homework", "1", "--out", str(tmp_path)]) == 1
    assert "not an empty folder" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_text(encoding="utf-8") == "mine"


def test_unknown_hunt_is_refused_with_the_known_ones(tmp_path, capsys):
    assert main(["homework", "5", "--bug", "nope", "--out", str(tmp_path / "new")]) == 1
    assert "stale_hits" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_list_and_rubric_are_printed(capsys):
    assert main(["homework", "--list"]) == main(["homework", "1", "--rubric", "--seed", "7"]) == 0
    printed = capsys.readouterr().out
    assert "bpe_merge" in printed and "stale_hits" in printed
    assert read_questions(find_phase(1), 7)[0].rubric[0] in printed
    assert "The reference prints" in printed
