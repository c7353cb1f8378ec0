"""The book's first page: the whole engine in one picture, and three routes through it."""

from html import escape

from .. import CourseError
from ..homework.tasks import read_exercises
from .briefs import Brief
from .lessons import opening_page

PARTS = {
    "Ways in": "Requests arrive, and answers leave.",
    "Text": "A prompt becomes tokens, and tokens become an answer.",
    "Loop": "Every step gives each running request one more token.",
    "Schedule": "Who takes part in this step?",
    "Memory": "Where are their keys and values kept?",
    "Model": "Scores for every next token.",
    "Kernels": "The arithmetic, made fast.",
    "Sample": "One token is chosen from the scores.",
    "Operations": "Measuring a server, and keeping it up.",
}
AFTERNOON = [
    *["tokenizer", "embedding", "attention", "decoder", "generation", "kv_cache"],
    *["static_batching", "continuous_batching", "chunked_prefill", "preemption"],
    *["paging", "prefix_cache"],
]
WEEKEND = ["speculative", "quantization", "overlap"]  # after the nine phases

PAGE = """\
# Build an inference engine

This is the engine that you will build, from a tokenizer to an OpenAI-compatible server. Each of its
parts leads to the chapter that builds it.

{picture}

## Three routes

The hours are estimates, for reading and running the lessons. You need a laptop, and no GPU:
[set it up](readme.md) with one command, or just read on, since every page has its saved outputs.

### An afternoon: {afternoon_hours} hours

The ideas that vLLM was built on. If you know how a transformer works, start at
[Generation](phase1_naive/generation.ipynb).

{afternoon}

### A weekend, before you read vLLM: {weekend_hours} hours

The nine phases, which take {phase_hours} hours, and then three electives.

{weekend}

End with [From here to vLLM](docs/vllm.md).

### A term: {term_hours} hours, and a project

One phase or track a week: {lesson_hours} hours of lessons, and {exercise_hours} of exercises.
Take the nine phases, then [the tracks](electives/index.ipynb) in any order, and end with
[the capstone](docs/capstone.md). [Teaching](docs/teaching.md) has the syllabus.
"""


def front_page(briefs: dict[str, Brief]) -> str:
    phases = [brief for brief in briefs.values() if not brief.unit.track]
    afternoon = route(AFTERNOON, briefs)
    weekend = route([*(brief.name for brief in phases), *WEEKEND], briefs)
    units = {brief.unit for brief in briefs.values()}
    lessons = sum(brief.minutes for brief in briefs.values())
    exercises = sum(exercise.minutes for unit in units for exercise in read_exercises(unit))
    return PAGE.format(
        picture=draw_course(list(briefs.values())),
        afternoon=stops(afternoon),
        afternoon_hours=hours(afternoon),
        weekend=stops(weekend),
        weekend_hours=hours(weekend),
        phase_hours=hours(phases),
        lesson_hours=round(lessons / 60),
        exercise_hours=round(exercises / 60),
        term_hours=round(lessons / 60) + round(exercises / 60),
    )


def route(names: list[str], briefs: dict[str, Brief]) -> list[Brief]:
    for place, name in enumerate(names):
        if skipped := set(briefs[name].needs) - set(names[:place]):
            raise CourseError(f"a route in book/front.py reaches {name} before {min(skipped)}")
    return [briefs[name] for name in names]


def hours(briefs: list[Brief]) -> int:
    return round(sum(brief.minutes for brief in briefs) / 60)


def stops(briefs: list[Brief]) -> str:
    """A line for each phase or track."""
    lines = []
    for unit in dict.fromkeys(brief.unit for brief in briefs):
        own = [brief for brief in briefs if brief.unit == unit]
        name = f"The {unit.track} track" if unit.track else unit.title.capitalize()
        links = ", ".join(f"[{brief.title}]({brief.page}.ipynb)" for brief in own)
        minutes = sum(brief.minutes for brief in own)
        lines.append(
            f"- [**{name}**]({unit.name}/{opening_page(unit)}.ipynb), {minutes} minutes: {links}"
        )
    return "\n".join(lines)


def draw_course(briefs: list[Brief]) -> str:
    """HTML, whose boxes can wrap on a phone."""
    if stray := next((brief for brief in briefs if brief.part not in PARTS), None):
        raise CourseError(f"the `part` of {stray.name} must be one of {', '.join(PARTS)}")

    def link(brief: Brief) -> str:
        kind, number = ("elective", "") if brief.unit.track else ("phase", brief.unit.key)
        return (
            f'<a class="{kind}" href="{brief.page}.html" title="{escape(brief.problem)}">'
            f"{number and f'<b>{number}</b> '}{escape(brief.title)}</a>"
        )

    def group(part: str) -> str:
        links = "".join(link(brief) for brief in briefs if brief.part == part)
        return f'<div class="group"><p><b>{part}.</b> {PARTS[part]}</p>{links}</div>'

    columns = [["Schedule", "Memory"], ["Model", "Kernels"], ["Sample"]]
    stages = "<i></i>".join(f"<div>{''.join(map(group, parts))}</div>" for parts in columns)
    loop = f'<div class="loop">{group("Loop")}<div class="stages">{stages}</div></div>'
    return (
        f'<figure class="engine course no-search">{group("Ways in")}<i></i>{group("Text")}<i></i>'
        f"{loop}{group('Operations')}<figcaption>A filled part is built in the phase with that "
        "number. An outlined part is an elective.</figcaption></figure>"
    )
