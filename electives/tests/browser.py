"""What the page's tests share: a browser, and a server whose steps they hand out one by one."""

import re
import shutil
import time
from contextlib import contextmanager

import pytest

from ..stepllm import LLM
from ..stepllm.server import background_server
from .serving import PATIENCE, Gate, skip_unless_required, wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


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
    """A tab. Others of its `context` share its connections, as tabs of one window do."""
    context, errors = browser.new_context(), []
    context.set_default_timeout(PATIENCE * 1000)
    context.on("weberror", lambda event: errors.append(event.error))
    yield context.new_page()
    context.close()
    assert errors == []


def light_llm(*arguments, **options):
    """One that needs no kernel compiled."""
    return LLM(*arguments, attention_backend="reference", **options)


@contextmanager
def visiting(page, llm, **options):
    """Open the page of a server whose engine stands still. Yield the gate, and the address."""
    gate = Gate(llm)
    with background_server(llm, **options) as url:
        page.goto(url)
        yield gate, url


def see(page, selector, pattern):
    deadline = time.monotonic() + PATIENCE
    while not any(re.search(pattern, text) for text in texts(page, selector)):
        assert time.monotonic() < deadline, f"no {pattern!r} in {texts(page, selector)}"
        time.sleep(0.02)


def texts(page, selector):
    return page.evaluate("s => [...document.querySelectorAll(s)].map(e => e.textContent)", selector)


def in_view(page, selector):
    """Is the first match wholly on the screen, and neither covered nor scrolled away in its box?"""
    script = """element => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        const at = y => document.elementFromPoint((left + right) / 2, y);
        return [top + 2, bottom - 2].every(y => element.contains(at(y)));
    }"""
    return page.locator(selector).first.evaluate(script)


def send(page, **fields):
    """Fill in the form and press Send, in one call: each call of the browser takes its time."""
    script = """fields => {
        for (const id in fields) document.getElementById(id).value = fields[id];
        document.getElementById('send').click();
    }"""
    page.evaluate(script, {"temperature": 0} | fields)


def step(llm, gate, count=1):
    goal = llm.stats.forward_calls + count
    gate.allow(count)
    wait_until(lambda: llm.stats.forward_calls == goal)
