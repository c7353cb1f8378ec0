"""The site that `make book` built, in Chromium."""

import subprocess

import pytest

from course.book.briefs import read_briefs
from course.book.lessons import read_lesson
from course.changes import count_lines, engine_changes
from course.chapters import all_units
from course.phases import ROOT, find_phase
from course.steps import find_step

from .browser import NEEDS_BOOK, browser, page, site  # noqa: F401

# ruff: noqa: F811  (a test's argument names an imported fixture)

pytestmark = NEEDS_BOOK
PYTHON = ROOT / ".venv" / "book" / "bin" / "python"
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def briefs():
    return read_briefs({unit: read_lesson(unit) for unit in all_units()})


def test_the_first_page_leads_to_every_chapter_and_offers_three_routes(page, briefs):
    page.goto("index.html")
    links = page.locator("figure.course a").evaluate_all(
        "all => all.map(a => a.getAttribute('href'))"
    )
    assert sorted(links) == sorted(f"{brief.page}.html" for brief in briefs.values())
    routes = page.locator("article h3").all_inner_texts()
    assert len(routes) == 3 and all("hours" in route for route in routes)
    page.locator("figure.course a", has_text="Swap").click()
    page.wait_for_url("**/phase5_paged/swap.html")


def test_a_chapter_begins_with_its_brief(page, briefs):
    page.goto("phase4_scheduler/chunked_prefill.html")
    brief, rows = briefs["chunked_prefill"], page.locator("h1 + .brief dd")
    problem, time, needs, gain, where = (text.strip() for text in rows.all_inner_texts())
    assert (problem, gain, needs) == (brief.problem, brief.gain, "Continuous batching")
    assert f"{brief.minutes} minutes" in time and "phase4_scheduler/lesson.ipynb" in where


def test_a_search_for_a_chapters_title_or_name_gives_its_top_first(page, briefs):
    page.goto("search.html")
    best = """query => {
        history.replaceState(null, "", "?" + new URLSearchParams({ q: query }));
        const [page, , anchor] = Search._performSearch(...Search._parseQuery(query)).pop();
        return page + anchor;
    }"""
    wanted = {brief.title.lower(): brief.page for brief in briefs.values()}
    wanted |= {name.replace("_", " "): brief.page for name, brief in briefs.items()}
    assert {query: page.evaluate(best, query) for query in wanted} == wanted


def test_a_searchs_snippets_are_the_pages_text(page):
    page.goto("search.html?q=KV+cache")
    for place in 1, 2, 3:
        page.locator(f"ul.search li:nth-child({place}) p.context").wait_for()
    assert page.locator("ul.search a").first.get_attribute("href") == "phase3_kvcache/kv_cache.html"
    snippets = page.locator("ul.search p.context").all_inner_texts()
    assert not [text for text in snippets if "System Settings" in text or "Ways in" in text]
    assert any("The size of the KV cache decides" in text for text in snippets)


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


def test_a_diff_names_a_data_file_and_opens_on_code(page):
    page.goto("phase0_basics/tokenizer.html")
    assert "tiny/tokenizer.json" in page.locator("#the-diff > p").last.inner_text()
    assert page.locator("#the-diff details[open] summary code").inner_text().endswith(".py")
    page.locator("#the-diff details").evaluate_all("all => all.forEach(fold => fold.open = true)")
    assert max(page.locator("pre").evaluate_all("all => all.map(pre => pre.scrollWidth)")) < 2000


def test_a_phone_stacks_formulas_and_says_when_one_is_cut_off(page):
    page.goto("phase7_optimizations/flash_attention.html")
    formulas = page.locator("div.math >> nth=0 >> math").all()
    first, second, third = (formula.bounding_box()["x"] for formula in formulas)
    assert first < second < third
    page.set_viewport_size(PHONE)
    boxes = [formula.bounding_box() for formula in formulas]
    assert all(0 <= box["x"] <= 390 - box["width"] for box in boxes)
    assert page.locator("div.math + .cue:visible").count() == 0
    page.goto("phase3_kvcache/kv_cache.html")
    page.locator("div.math:has-text('bytes per token') + .cue").wait_for()


def test_a_phone_enlarges_a_figure_by_touch_or_keyboard(page):
    page.set_viewport_size(PHONE)
    page.goto("phase4_scheduler/chunked_prefill.html")
    figure, button = page.locator("article img").last, page.locator(".enlarge").last
    share = "image => image.clientWidth / image.naturalWidth"
    assert figure.evaluate(share) < 0.7
    figure.click()
    assert figure.evaluate(share) == 1 and page.evaluate("document.body.scrollWidth") <= 390
    button.press("Enter")
    assert figure.evaluate(share) < 0.7
    page.set_viewport_size({"width": 1400, "height": 800})
    button.wait_for(state="hidden")


def test_a_phones_contents_close_on_the_place_that_was_chosen(page):
    page.set_viewport_size(PHONE)
    page.goto("phase4_scheduler/preemption.html")
    page.locator(".secondary-toggle:visible").click()
    page.locator("dialog[open] a", has_text="Exercises").click()
    page.locator("dialog[open]").wait_for(state="detached")
    top = "document.querySelector('#exercises').getBoundingClientRect().top"
    page.wait_for_function(f"Math.abs({top}) < 200")


@pytest.mark.parametrize(
    "name",
    [
        "index",
        "readme",
        "docs/map",
        "docs/vllm",
        "phase5_paged/swap",
        "electives/matmul",
        "chapters",
    ],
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
