"""The pages that a student reads, and the key that only the instructor does."""

from collections.abc import Sequence
from itertools import zip_longest

from ..phases import Phase
from .tasks import Exercise, Hunt, read_extension, read_hunts, read_questions

SET_UP = """\
## Set-up

You need Python 3.11 to 3.14. A CPU is enough, and after this step no network is needed.
Run every command in this folder.

```sh
python -m venv .venv
source .venv/bin/activate    # on Windows: .venv\\Scripts\\activate
python scripts/install.py --cpu    # pip install -r requirements.txt, without CUDA's 3 GB
```
"""

INTERPRETED = """\
This exercise runs under Triton's interpreter. It needs no GPU, but Triton exists only for Linux,
and without it the tests are skipped, which is no pass. On Windows use WSL. On macOS use a Linux
container, or upload this folder to Colab. The same goes for the grader: without Triton it reports
your answer as not graded."""

METHOD = """\
Do these once the exercises pass, since they measure your engine. Read a question's script, and
write your prediction down before you run it. A wrong prediction costs nothing if you explain where
it went wrong. The numbers in this copy were drawn with seed {seed}.
"""

HAND_IN = """\
## Handing in

Hand in this folder, or a zip of it without `.venv`. Keep `homework.json` as it is. The grader uses
its own copy of the tests, perhaps with other random inputs: to try some, set the environment
variable `STEPLLM_SEED` to any whole number. If you have the course's repository, then
`python -m course grade THIS_FOLDER`, run there, prints your score.
"""


def exercise_handout(phase: Phase, exercises: list[Exercise]) -> str:
    points, minutes = sum(e.points for e in exercises), sum(e.minutes for e in exercises)
    rows = [f"| `{e.name}` | {e.title} | {e.points} | {e.minutes} |" for e in exercises]
    lesson = phase.lesson.relative_to(phase.path.parent).as_posix()
    intro = f"""\
# Homework for {phase.title}

`stepllm/` is an LLM inference engine with some functions missing. Each one raises
`NotImplementedError`, and its docstring says what it must do. Read the top of its file first: it
explains the idea. Keep the names and parameters; add any helpers and imports you like inside
`stepllm/`. The lesson that goes with them is the course's `{lesson}`.

Work in the order below, because an exercise's tests may use the earlier ones. An exercise earns
its points when all of its tests pass. The grader fills in the other exercises for you, so one gap
does not cost the rest. Then it runs your passing answers together, on all of the tests below, and
a fault that shows only there costs points too. A plain `pytest` runs still more tests, which are
not graded: a few of them ask for savings of work that a right answer need not make.

| Exercise | Subject | Points | Minutes |
|---|---|---|---|
"""
    table = "\n".join([*rows, f"| total | | {points} | {minutes} |"]) + "\n"
    written = "## Written questions\n\nThey are in [ANSWERS.md](ANSWERS.md). Answer them there.\n"
    extension = f"## Extension (optional)\n\n{read_extension(phase).strip()}\n"
    sections = [_section(number, e) for number, e in enumerate(exercises, start=1)]
    return "\n".join([intro + table, SET_UP, *sections, written, extension, HAND_IN])


def _section(number: int, exercise: Exercise) -> str:
    places = [target.split("::") for target in exercise.targets]
    tests = " ".join(f"tests/{test}" for test in exercise.tests)
    lines = [
        f"## {number}. {exercise.title} (`{exercise.name}`)",
        f"{exercise.points} points, about {exercise.minutes} minutes.",
        exercise.goal.strip(),
        "Write " + " and ".join(f"`{name}` in `stepllm/{file}`" for file, name in places) + ".",
        f"```sh\n{'TRITON_INTERPRET=1 ' if exercise.interpreted else ''}pytest {tests}\n```",
    ]
    if exercise.interpreted:
        lines.append(INTERPRETED)
    if exercise.needs:
        names = " and ".join(f"`{name}`" for name in exercise.needs)
        lines.append(f"Some of these tests pass only once you have also written {names}.")
    for level, hint in zip(["a nudge", "the plan", "nearly there"], exercise.hints, strict=True):
        lines.append(f"<details><summary>Hint: {level}</summary>\n\n{hint}\n\n</details>")
    return "\n\n".join(lines) + "\n"


def answers_sheet(phase: Phase, seed: int = 0) -> str:
    parts = [f"# Written questions for {phase.title}\n", METHOD.format(seed=seed)]
    for number, question in enumerate(read_questions(phase, seed), start=1):
        parts += [f"## Question {number} ({len(question.rubric)} points)\n"]
        parts += [f"{question.text.strip()}\n"]
        if question.script:
            measure = f"What `python -m questions.q{number}` prints:\n"
            parts += ["Your prediction:\n", measure, "Your explanation:\n"]
        else:
            parts += ["Your answer:\n"]
    return "\n".join(parts)


def hunt_handout(phase: Phase, hunt: Hunt) -> str:
    report = f"""\
# Bug hunt for {phase.title}: {hunt.title}

{hunt.points} points, about {hunt.minutes} minutes.

`stepllm/` is an LLM inference engine with one fault in it. This is the report:

> {" ".join(hunt.symptom.split())}

See it for yourself, after the set-up below:

```sh
python symptom.py
```

Find the cause and mend it. The fix is a few lines in one function. You are done when the symptom
has gone and `pytest` passes.
"""
    return "\n".join([report, SET_UP, HAND_IN])


def answer_key(phase: Phase, seed: int = 0, printed: Sequence[str] = ()) -> str:
    """`printed` is what each question's script gives on the reference."""
    parts = [f"# Key for {phase.title}, seed {seed}: not for students\n"]
    questions = zip_longest(read_questions(phase, seed), printed)
    for number, (question, output) in enumerate(questions, start=1):
        parts.append(f"## Question {number}\n\n{question.text.strip()}\n")
        if output:
            parts.append(f"The reference prints:\n\n```\n{output}```\n")
        parts.append("".join(f"- 1 point: {item}\n" for item in question.rubric))
    for hunt in read_hunts(phase):
        parts.append(f"## Bug hunt `{hunt.name}`\n\nIn `{hunt.target}`. {hunt.cause.strip()}\n")
    return "\n".join(parts)
