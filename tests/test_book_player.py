"""The player in the built book, in Chromium."""

import json
from dataclasses import replace

import pytest

from course.phases import find_phase

from .browser import NEEDS_BOOK, browser, page, site  # noqa: F401

# ruff: noqa: F811  (a test's argument names an imported fixture)

pytestmark = NEEDS_BOOK
TRACE = "application/vnd.stepllm.trace+json"


def recorded_runs(phase):
    cells = json.loads(phase.lesson.read_bytes())["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return [data[TRACE]["frames"] for data in outputs if TRACE in data]


def assert_shows(player, frame):
    def attributes(selector, *names):
        read = "(all, names) => all.map(one => names.map(name => one.dataset[name]))"
        return player.locator(selector).evaluate_all(read, list(names))

    assert player.locator(".position").inner_text().startswith(f"step {frame['step']} ")
    for queue in "running", "waiting":
        assert attributes(f".part.{queue} .request", "id") == [[r["id"]] for r in frame[queue]]
    tables = [request.get("blocks", []) for request in frame["running"]]
    for block, count, state in attributes(".block[data-block]", "block", "count", "state"):
        assert int(count) == sum(int(block) in table for table in tables)
        assert (state == "findable") == (int(block) in frame["findable_blocks"])
    assert player.locator(".block[data-block]").count() == frame.get("num_blocks", 0)


@pytest.mark.parametrize(
    ("phase", "chapter", "run", "sentence"),
    [
        (
            find_phase(4),
            "preemption",
            2,
            "was preempted: the cache was full, and it will be recomputed.",
        ),
        (find_phase(5), "prefix_cache", 1, "found in the prefix cache."),
        (
            replace(find_phase("electives"), track="speed"),
            "speculative",
            0,
            "accepted, so it gained",
        ),
    ],
)
def test_the_player_steps_by_keyboard_through_the_recorded_states(
    page, phase, chapter, run, sentence
):
    frames, said = recorded_runs(phase)[run], ""
    page.goto(address := f"{phase.name}/{chapter}.html")
    player = page.locator(".player")
    player.focus()
    for frame in frames:
        assert_shows(player, frame)
        said += player.locator(".sentences").inner_text()
        page.keyboard.press("ArrowRight")
    assert_shows(player, frames[-1])
    assert sentence in said
    for key, index in ("ArrowLeft", -2), ("Home", 0), ("End", -1):
        page.keyboard.press(key)
        assert_shows(player, frames[index])
    assert page.url.endswith(address)  # the theme turns the page on an arrow key


def test_the_player_plays_pauses_and_scrubs(page):
    page.clock.install()
    page.goto("phase5_paged/prefix_cache.html")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)
    frames, player = recorded_runs(find_phase(5))[1], page.locator(".player")
    player.press("Space")
    page.clock.run_for(1000)
    player.press("Space")
    page.clock.run_for(5000)
    assert_shows(player, frames[2])
    player.locator(".scrubber").fill("4")
    assert_shows(player, frames[4])
