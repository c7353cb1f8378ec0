"""The site that `make book` built, in Chromium."""

import subprocess

import pytest

from course.changes import count_lines, engine_changes
from course.phases import ROOT, find_phase
from course.steps import find_step

from .browser import NEEDS_BOOK, browser, page, site  # noqa: F401

# ruff: noqa: F811  (a test's argument names an imported fixture)

pytestmark = NEEDS_BOOK
PYTHON = ROOT / ".venv" / "book" / "bin" / "python"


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
