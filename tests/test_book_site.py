"""The site that `make book` built, in Chromium. These run if STEPLLM_REQUIRE includes "book"."""

import json
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from course.changes import count_lines, engine_changes
from course.phases import ROOT, find_phase
from course.steps import find_step

pytestmark = [
    pytest.mark.skipif(
        "book" not in os.environ.get("STEPLLM_REQUIRE", ""), reason="needs the book"
    ),
    pytest.mark.xdist_group("book"),  # one browser
]
PYTHON = ROOT / ".venv" / "book" / "bin" / "python"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
TRACE = "application/vnd.stepllm.trace+json"


@pytest.fixture(scope="module")
def site():
    """Below a folder, as on GitHub Pages."""
    assert (ROOT / "build" / "book" / "index.html").exists(), "run `make book` first"
    handler = partial(SimpleHTTPRequestHandler, directory=ROOT / "build")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = "chromium", "chromium-browser", "google-chrome"
    assert (path := next(filter(None, map(shutil.which, names)), None)), "there is no Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, site):
    """No test may meet an error in a script, a missing file, or a request to another host."""
    context, faults = browser.new_context(base_url=site), []
    context.set_default_timeout(120_000)
    context.on("weberror", lambda event: faults.append(event.error))
    context.on("request", lambda request: request.url.startswith(site) or faults.append(request))
    context.on("response", lambda response: response.status < 400 or faults.append(response))
    yield context.new_page()
    context.close()
    assert faults == []


def test_search_finds_preemption(page):
    page.goto("index.html")
    page.keyboard.press("Control+k")
    page.keyboard.type("preemption")
    page.keyboard.press("Enter")
    page.wait_for_url("**/search.html?q=preemption")
    page.locator('ul.search a[href*="phase4_scheduler/preemption.html"]').first.click()
    page.wait_for_url("**/phase4_scheduler/preemption.html*")


def test_maths_is_laid_out_in_the_books_own_font(page):
    page.goto("phase0_basics/attention.html")
    top, bottom = (part.bounding_box() for part in page.locator("mfrac >> nth=0 >> > *").all())
    assert top["height"] > 0 and top["y"] + top["height"] <= bottom["y"]
    assert "\\" not in page.locator("div.math").first.inner_text()
    loaded = "document.fonts.ready.then(all => [...all].map(font => [font.family, font.status]))"
    assert ["Book Math", "loaded"] in page.evaluate(loaded)


def test_a_chapter_has_its_diff_its_exercises_and_its_neighbours(page):
    page.goto("phase4_scheduler/chunked_prefill.html")
    added, removed = count_lines(engine_changes([find_step(find_phase(4), "chunked_prefill")]))
    assert (page.locator(".gi").count(), page.locator(".gd").count()) == (added, removed)
    colour = "line => getComputedStyle(line).color"
    assert len({page.locator(s).first.evaluate(colour) for s in (".gi", ".gd", "pre")}) == 3
    assert "scheduling/" in page.locator(".engine").locator(".lit").first.inner_text()
    assert page.locator("#exercises h3").count() >= 1
    assert page.locator("a.left-prev").get_attribute("href") == "continuous_batching.html"
    assert page.locator("a.right-next").get_attribute("href") == "preemption.html"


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


@pytest.mark.parametrize(
    "name", ["index", "docs/map", "phase5_paged/swap", "electives/matmul", "chapters"]
)
def test_a_page_fits_a_phone_and_follows_its_dark_mode(page, name):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    page.goto(f"{name}.html")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("html").get_attribute("data-theme") == "dark"


def test_every_warning_fails_the_build(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "index.md").write_text("# Title\n\n[gone](gone.md) and $\\nonsense$")
    code = "from course.book.site import *; print(build(*map(Path, sys.argv[1:])))"
    words = [PYTHON, "-c", code, tmp_path / "source", tmp_path / "site"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout == "False\n" and "gone.md" in done.stderr and "nonsense" in done.stderr
