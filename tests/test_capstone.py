"""The capstone's referee, on a short scenario: honest engines are scored, and no others."""

import csv
import itertools
import json
import re
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import torch

from course.__main__ import main
from course.capstone import judge
from course.capstone.referee import Foul, lateness
from course.capstone.referee import __main__ as practice
from course.capstone.referee import run as referee_run
from course.capstone.referee.contestant import Contestant
from course.capstone.referee.lateness import Reason, who_was_late
from course.capstone.referee.model import Model
from course.capstone.referee.picture import draw
from course.capstone.referee.run import CALL, MOST_NOT_GREEDY, MOST_SHORTFALL, Answer, Run, Step
from course.capstone.referee.scenario import MEMORY, QUICK, TARGETS, Request, Scenario
from course.capstone.starter import TINY, reference, starter
from course.phases import write_files

pytestmark = pytest.mark.xdist_group("capstone")

# One process plays every engine: at each start, its service applies the edit in `edit.py`.
EDITABLE = b"""
Honest = Service
def Service(memory, model):
    names = dict(globals(), memory=memory, model=model, self=Honest(memory, model))
    names |= {"add": names["self"].add, "step": names["self"].step}
    exec(open("edit.py").read(), names)
    return names["self"]
"""
CHEATS = {
    "drops": ("self.add = lambda job: job.kind == 'document' or add(job)", "dropped or cut short"),
    "cuts": (
        "self.add = lambda job: add(Job(**vars(job) | {'max_tokens': min(job.max_tokens, 20)}))",
        "got 20 of its",
    ),
    "pads": (
        "self.step = lambda now: {name: ids * 2 for name, ids in step(now).items()}",
        "is wrong|was given more",
    ),
    "skips_the_prompt": (
        "self.add = lambda job: add(Job(**vars(job) | {'prompt': job.prompt[-8:]}))",
        "is wrong",
    ),
    "own_model": (
        "del add, step; self = Honest(memory - 2**22, model); worker = self.engine.runner.worker\n"
        "import stepllm; worker.model = stepllm.load_model()",
        "is wrong",
    ),
    "edits_counters": ("self.engine.stats.computed_tokens -= 100", "stats.computed_tokens says"),
    "larger_cache": ("del add, step; self = Honest(memory + 2**22, model)", "allowed"),
    "hidden_array": ("import numpy; self.more = {0: (numpy.ones(2**19),)}", "allowed"),
    "invents": ("self.step = lambda now: {'chat-99-0': [1]}", "nobody has asked"),
    "raises": ("self.step = lambda now: 1 / 0", "ZeroDivisionError"),
}
# Small steps, and the engine's own account of whose tokens were in each.
LOGGED = """
del add, step, self.engine
self.engine = Engine(EngineConfig(
    device="cpu", attention_backend="reference", max_kv_tokens=4096, max_num_batched_tokens=128,
    trace=True,
))
self.engine.runner.worker.model = model
def logged(now, step=self.step):
    import json
    new = step(now)
    with open({log!r}, "a") as file:
        print(json.dumps(self.engine.trace[-1].computed), file=file)
    return new
self.step = logged
"""


def without_kernels():
    """Compiling them would take longer than all of these tests."""
    engine = reference()
    backend = b'device="cpu", attention_backend="reference"'
    return engine | {"service.py": engine["service.py"].replace(b'device="cpu"', backend)}


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("engine"), without_kernels()
    write_files(folder / "stepllm", files | {"service.py": files["service.py"] + EDITABLE})

    def play(edit="", progress=False):
        (folder / "edit.py").write_text(edit, encoding="utf-8")
        scenario = Scenario(TINY, 5, size=0.015)
        scenario.requests = [r for r in scenario.requests if not r.name.endswith("-0-2")]
        run = Run(engine, scenario, Model(TINY, 5)).play(progress)
        run.check(progress)
        return run

    with closing(Contestant(folder)) as engine:
        yield play


def test_clock_moves_with_the_counted_work_and_a_chat_goes_on_from_its_own_answer(play):
    run = play()
    assert (
        sum(step.duration for step in run.steps) == CALL * run.forward_calls + run.computed_tokens
    )
    assert 0 < run.on_time() <= len(run.answers) == len(run.scenario.requests)
    first, second = run.answers["chat-0-0"], run.answers["chat-0-1"]
    so_far = first.prompt + first.token_ids
    assert second.prompt[: len(so_far)] == so_far and len(second.prompt) > len(so_far)


def test_answers_that_are_held_back_are_late_but_no_foul(play):
    run = play("self.step = lambda now: step(now) if now > 20_000 else {}")
    assert run.on_time() == 0 and all(answer.complete for answer in run.answers.values())
    reasons = {one.request.name: one.reason for one in who_was_late(run)}
    assert reasons.pop("chat-0-1") == Reason.PREVIOUS_TURN
    assert set(reasons.values()) == {Reason.QUEUED} and len(reasons) == len(run.answers) - 1


def test_answers_that_stop_after_their_first_token_are_paused(play):
    run = play("self.step = lambda now: {} if now < 20_000 and self.sent else step(now)")
    first = min(run.answers.values(), key=lambda answer: answer.times[0])
    assert [one.reason for one in who_was_late(run) if one.request == first.request] == [
        Reason.PAUSED
    ]


def test_referee_finds_a_prompt_in_each_step_that_the_engine_spent_on_it(play, tmp_path):
    log = tmp_path / "computed"
    run = play(LOGGED.format(log=str(log)))
    computed = [json.loads(line) for line in log.read_text().splitlines()]
    for name, answer in run.answers.items():
        for step, counts in zip(run.steps, computed, strict=True):
            if counts.get(name, 0) > 1:
                assert step.has_piece_of(answer.prompt)
            if max(counts.values(), default=0) <= 1:
                assert step.end > answer.times[0] or not step.has_piece_of(answer.prompt)
    assert sum(counts.get("document-0-0", 0) > 1 for counts in computed) > 3


PROMPT = [5, 6, 7, 8]


def steps(*timeline):
    """From the end of each, and the first position and ids of the one chunk in it."""
    made, now = [], 0
    for end, start, ids in timeline:
        call = torch.tensor(ids), torch.arange(start, start + len(ids))
        made.append(Step([call], end - now, now := end))
    return made


# Sent at 0, with its first token due at 500. Columns: previous turn's end, handed over, steps.
LATE_STARTS = [
    (Reason.LONG_STEP, 0, 480, [(480, 0, [1, 2]), (550, 0, PROMPT)]),
    (Reason.SLOW_PREFILL, 0, 0, [(300, 0, [5, 6]), (500, 0, [1, 2]), (600, 2, [7, 8])]),
    (Reason.QUEUED, 0, 0, [(300, 1, [5, 6]), (500, 0, [1, 2]), (600, 0, PROMPT)]),
    (Reason.QUEUED, 0, 0, [(300, 0, [5]), (500, 1, [6]), (600, 0, PROMPT)]),  # decodes, by chance
    (Reason.PREVIOUS_TURN, 450, 450, [(450, 9, [1]), (550, 0, PROMPT)]),
    (Reason.QUEUED, 450, 450, [(450, 9, [1]), (5000, 9, [1]), (5100, 0, PROMPT)]),
    (Reason.PREVIOUS_TURN, 501, 501, [(501, 9, [1]), (5000, 9, [1]), (5100, 0, PROMPT)]),
]


@pytest.mark.parametrize(("reason", "free", "handed_over", "timeline"), LATE_STARTS)
def test_late_first_token_is_put_down_to_the_longest_wait(reason, free, handed_over, timeline):
    request = Request("a", "urgent", 0, PROMPT, 1)
    answer = Answer(request, PROMPT, handed_over, [1], times=[timeline[-1][0]])
    assert lateness.late_start(answer, free, steps(*timeline)) == reason


@pytest.mark.parametrize(("gap", "reason"), [(40, Reason.SLOW_DECODE), (60, Reason.PAUSED)])
def test_late_last_token_is_put_down_to_a_pause_only_if_that_is_half_of_it(gap, reason):
    answer = Answer(Request("a", "urgent", 0, PROMPT, 2), PROMPT, 0, [1, 1], times=[400, 700])
    timeline = steps((400, 0, PROMPT), (400 + gap, 9, [2]), (700, 4, [1]))
    assert lateness.late_end(answer, 100, timeline) == reason


def test_practice_shows_progress_keeps_the_reference_and_explains_the_late(
    play, tmp_path, monkeypatch, capsys
):
    def referee(run, *flags):
        monkeypatch.setattr(practice, "play", lambda *_: run)
        monkeypatch.setattr(sys, "argv", ["referee", "--quick", *flags])
        return practice.main(), capsys.readouterr()

    write_files(tmp_path, starter())
    monkeypatch.setattr(practice, "__file__", str(tmp_path / "referee/__main__.py"))
    good = play(progress=True)
    assert re.search(r"Served .* of 8 requests.*Checked", capsys.readouterr().err, re.DOTALL)
    status, (out, _) = referee(good)
    assert status == 0 and "Counted score: 1.00" in out and "seconds" not in out

    (tmp_path / "stepllm/mine.py").touch()
    bad = play("self.step = lambda now: step(now) if now > 20_000 else {}")
    status, (out, _) = referee(bad, "--late")
    score = judge.counted_score(bad.on_time_by_kind(), good.on_time_by_kind())
    assert status == 0 and score < 1 and f"Counted score: {score:.2f}" in out
    assert re.search(r"queued +1 +2 +4 .*\nprevious turn +1 +0 +0 ", out)
    with (tmp_path / "runs/quick-0-mine.csv").open(newline="") as file:
        assert {row["name"] for row in csv.DictReader(file)} == set(bad.answers)
    assert (tmp_path / "runs/quick-0-mine.png").read_bytes().startswith(b"\x89PNG")
    figure = draw(bad.scenario.requests, who_was_late(bad))
    assert re.match(r"8 of 8 .* late\n.* 7 of them: queued", figure.get_suptitle())
    marks = [sum(len(c.get_offsets()) for c in panel.collections) for panel in figure.axes]
    assert marks == [2, 2, 4]
    assert draw(good.scenario.requests, []).get_suptitle() == "All 8 requests were on time"

    assert "quick-1-reference.json is missing" in referee(bad, "--seed", "1")[1].out
    for damage in "", "[]", '{"chat": 1}', '{"chat": -1, "document": 0, "urgent": 0}':
        (tmp_path / "runs/quick-0-reference.json").write_text(damage)
        assert "missing or damaged" in referee(bad)[1].out
    (tmp_path / "runs/quick-2-mine.png").mkdir()
    status, (_, err) = referee(bad, "--late", "--seed", "2")
    assert status == 1 and "Could not save" in err


@pytest.mark.parametrize("name", CHEATS)
def test_engine_that_breaks_a_rule_is_told_which(name, play):
    edit, reason = CHEATS[name]
    with pytest.raises(Foul, match=reason):
        play(edit)


def test_scenario_depends_on_its_seed_alone_and_outgrows_the_cache():
    one, again, other = (Scenario(TINY, seed).requests for seed in (1, 1, 2))
    assert one == again != other
    documents = [r for r in one if r.kind == "document" and r.name.endswith("-0")]
    assert sum(len(request.text) for request in documents) * 4096 > 4 * MEMORY


def test_handout_states_the_referees_rules_and_needs_nothing_of_the_course():
    files = starter()
    rules = f"{MEMORY // 2**20} MiB", f"{MOST_NOT_GREEDY:.0%} of", f"{MOST_SHORTFALL} in"
    for rule in [*rules, f"{CALL} for each forward", f"{judge.SECONDS} seconds"]:
        assert rule in files["README.md"].decode()
    assert (
        f"It has {len(Scenario(TINY, 0, QUICK).requests)} requests" in files["README.md"].decode()
    )
    assert all(f"| {reason.label} |" in files["README.md"].decode() for reason in Reason)
    assert b"matplotlib==" in files["requirements.txt"] and b"tqdm==" in files["requirements.txt"]
    imports = re.compile(rb"^\s*(from|import) (course|phase\d)", re.MULTILINE)
    assert not [name for name in files if name.endswith(".py") and imports.search(files[name])]


def test_rubric_names_something_for_each_of_its_points():
    handout = starter()["README.md"].decode()
    rows = re.findall(r"^\| [\w ]+ \| (\d) \| (.+) \|$", handout, re.MULTILINE)
    assert [int(points) for points, _ in rows] == [len(each.split(";")) for _, each in rows]
    assert f"out of {sum(int(points) for points, _ in rows)}," in handout


def on_time(chat, document, urgent):
    return {"chat": chat, "document": document, "urgent": urgent}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("served", [0, 5])
def test_giving_up_one_kind_for_all_of_the_others_scores_below_the_reference(kind, served):
    ours, everything = on_time(36, 31, 55), on_time(180, 108, 212)
    assert judge.counted_score(everything | {kind: served}, ours) < 1
    assert judge.counted_score(ours | {kind: ours[kind] + 1}, ours) > 1
    assert judge.counted_score(ours, ours) == 1


# Each of its steps costs three seconds more, but only when it sees that its work is counted.
SLY = b"""
import os
class Service(Service):
    def __init__(self, memory, model):
        super().__init__(memory, model)
        self.cost = b"..." if model is not None else b""
    def step(self, now):
        with open(os.environ["SPENT"], "ab") as file:
            file.write(self.cost)
        return super().step(now)
"""


class Stopwatch:
    """A second passes between two readings, and one more for each byte added to the file."""

    def __init__(self, spent):
        self.spent, self.readings = spent, itertools.count()
        spent.touch()

    def perf_counter(self):
        return next(self.readings) + self.spent.stat().st_size


def test_class_is_ranked_a_slow_trick_is_paid_for_and_a_crash_harms_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "Scenario", partial(Scenario, size=0.015))
    monkeypatch.setattr(judge, "reference", without_kernels)
    monkeypatch.chdir(tmp_path)
    for name in "untouched", "broken", "sly":
        assert main(["capstone", "--out", name]) == 0
    write_files(tmp_path / "untouched/stepllm", without_kernels())
    (tmp_path / "broken/stepllm/__init__.py").write_text("import os; os._exit(0)")
    sly = without_kernels()
    write_files(tmp_path / "sly/stepllm", sly | {"service.py": sly["service.py"] + SLY})
    monkeypatch.setattr(referee_run, "time", Stopwatch(tmp_path / "spent"))
    monkeypatch.setenv("SPENT", str(tmp_path / "spent"))
    assert main(["leaderboard", "broken", "untouched", "sly", "--seed", "3"]) == 0
    marks = json.loads((tmp_path / "leaderboard/marks.json").read_bytes())
    broken, untouched, sly = marks["submissions"]
    assert (broken["score"], untouched["score"]) == (0, 1)
    scores = [[column["value"] for column in r["leaderboard"]] for r in (untouched, sly)]
    assert scores == [[1, 1], [1, 0.25]] and marks["format_version"] == 2
    assert "process ended" in broken["tests"][0]["output"]
    page = (tmp_path / "leaderboard/index.html").read_text(encoding="utf-8")
    assert page.index("untouched") < page.index("broken")


@pytest.mark.slow
def test_untouched_folder_runs_its_own_referee_and_scores_one(tmp_path):
    assert main(["capstone", "--out", str(tmp_path / "mine")]) == 0
    command = [sys.executable, "-m", "referee", "--seed", "9"]
    printed = subprocess.check_output(command, cwd=tmp_path / "mine", text=True)
    marks = tmp_path / "marks.json"
    assert main(["grade", str(tmp_path / "mine"), "--seed", "9", "--json", str(marks)]) == 0
    result = json.loads(marks.read_bytes())
    assert result["score"] == 1 and result["tests"][0]["output"].count(printed.splitlines()[0]) == 2


STARVING = """
class Service(Service):
    held = []
    def add(self, job):
        self.held.append(job) if job.kind == "document" else super().add(job)
    def step(self, now):
        while now > 70_000 and self.held:
            super().add(self.held.pop())
        return super().step(now)
"""


@pytest.mark.slow
def test_quick_run_is_overloaded_and_giving_up_the_documents_loses_in_it(tmp_path):
    assert main(["capstone", "--out", str(tmp_path)]) == 0
    command = [sys.executable, "-m", "referee", "--quick", "--late"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert 0 < int(printed.split()[0]) < 250 * 0.4 and "\nqueued " in printed
    with (tmp_path / "stepllm/service.py").open("a", encoding="utf-8") as file:
        file.write(STARVING)
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "document 0 of" in printed and re.search(r"Counted score: 0\.[0-2]", printed)
