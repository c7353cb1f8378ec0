"""The page at `/`, in a real browser."""

import shutil

import pytest

from ..stepllm import LLM, SamplingParams
from ..stepllm.server import background_server
from .serving import PATIENCE, Gate, http, send_raw, skip_unless_required, wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        skip_unless_required("chromium", "there is no Chromium on the PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_unless_required("chromium", "playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert errors == []


def see(page, selector, pattern):
    page.wait_for_selector(f"{selector}:text-matches('{pattern}')")


def test_the_page_shows_queues_shared_blocks_and_only_its_own_text(page):
    llm, prompt = LLM(max_num_seqs=3), "I cannot fall asleep tonight. Tell me a story about a panda"
    params = SamplingParams(temperature=0, max_tokens=200)
    expected = llm.chat([{"role": "user", "content": prompt}], params, False)[0].outputs[0].text
    gate, visited = Gate(llm), []
    page.on("request", lambda request: visited.append(request.url))
    with background_server(llm) as url, send_raw(url, {"prompt": "my secret"}), http(url) as client:
        wait_until(llm.engine.has_unfinished_requests)
        page.goto(url)
        for field, value in {"prompt": prompt, "temperature": "0", "copies": "4"}.items():
            page.fill(f"#{field}", value)
        page.click("#send")
        see(page, "#num_waiting", "^5$")
        gate.allow(2)
        see(page, "#num_running", "^3$")
        see(page, "#summary", ", [1-9] shared")
        assert page.inner_text("#num_waiting") == "2"
        assert "other" in page.inner_text("#running") and "#" in page.inner_text("#running")
        assert "secret" not in page.content() + client.get("/state").text
        page.locator(".answer button").last.click()
        see(page, ".note", "stopped")
        gate.open()
        page.wait_for_selector(".answer button", state="detached")
        assert page.locator(".text").all_text_contents()[:3] == [expected] * 3
        see(page, "#summary", "^0 of")
    assert all(address.startswith(url) for address in visited)


def test_the_page_asks_for_the_key_and_keeps_markup_as_text(page):
    llm = LLM()
    step = llm.engine.step

    def step_and_write_markup():  # the bundled model knows no HTML
        outputs = step()
        for output in outputs:
            output.outputs[0].text = MARKUP + output.outputs[0].text
        return outputs

    llm.engine.step = step_and_write_markup
    with background_server(llm, api_key="sesame", served_model_name=MARKUP) as url:
        page.goto(url)
        page.fill("#key", "sesame")
        page.fill("#prompt", MARKUP)
        page.fill("#copies", "6")
        page.click("#send")
        see(page, ".note", "tokens")
        see(page, "#status", "idle")
    assert page.locator(".text").count() == 6
    for selector in ".text", ".asked", "#model":
        assert page.locator(selector).first.text_content().startswith(MARKUP)
    assert page.locator("img").count() == 0 and page.title() == "stepllm"
