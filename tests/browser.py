"""What the tests of the built book share. They run if STEPLLM_REQUIRE includes "book"."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from course.phases import ROOT

NEEDS_BOOK = [
    pytest.mark.skipif(
        "book" not in os.environ.get("STEPLLM_REQUIRE", ""), reason="needs the book"
    ),
    pytest.mark.xdist_group("book"),  # one browser at a time
]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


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
