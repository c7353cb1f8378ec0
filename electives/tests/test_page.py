"""The page draws the engine, says why an answer stands still, and never pretends to be live."""

import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from ..stepllm import SamplingParams
from ..stepllm.server import background_server, create_app
from ..stepllm.server.page import MAX_FINDABLE_SHOWN, live_frame
from .browser import browser, in_view, light_llm, page, see, send, step, texts, visiting  # noqa: F401
from .helpers import exactly, random_ids
from .models import copy_of_tiny
from .scripted import scripted_llm
from .serving import http, send_raw, wait_until

# ruff: noqa: F811  (a test's argument names an imported fixture)

PROMPT = "I cannot fall asleep tonight. Tell me a story about a panda"
PHONE = {"width": 390, "height": 664}  # what is left between a browser's bars
MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"max_num_seqs": 1}, "slot"),
        ({"max_kv_tokens": 48}, "memory"),
        ({"max_num_batched_tokens": 8}, "budget"),
    ],
)
def test_a_frame_says_what_the_first_in_line_lacks(limit, reason):
    engine = scripted_llm(**limit).engine
    for seed, name in enumerate("ab"):
        engine.add_request(name, random_ids(30, seed), exactly(9))
    assert live_frame(engine)["waiting_for"] is None
    engine.step()
    frame = live_frame(engine)
    assert (frame["step"], frame["num_waiting"], frame["waiting_for"]) == (1, 1, reason)


def test_a_sample_that_found_no_slot_is_not_taken_for_preempted():
    engine = scripted_llm(max_num_seqs=2).engine
    engine.add_request("reply/1", [1, 2], exactly(9, n=3))  # the response's second prompt
    engine.step()
    (waiting,) = live_frame(engine)["waiting"]
    assert (waiting["id"], waiting["index"]) == ("reply", 5)
    assert waiting["output_tokens"] == 1 and not waiting["preempted"]


def test_findable_blocks_are_the_free_ones_that_a_prompt_could_still_hit():
    engine = scripted_llm(block_size=2, max_kv_tokens=240).engine
    pool, hashes, counts = engine.scheduler.kv.pool, set(), set()
    for place in range(12):
        engine.add_request(str(place), random_ids(50, place % 7), exactly(3 + place))
    while engine.has_unfinished_requests():
        requests = [request for (request,) in engine.requests.values()]
        engine.step()
        hashes.update(name for request in requests for name in request.block_hashes)
        findable, frame = set(map(pool.find, hashes)) & set(pool.free), live_frame(engine)
        assert frame["num_findable"] == len(findable) and set(frame["findable_blocks"]) <= findable
        assert len(frame["findable_blocks"]) == min(len(findable), MAX_FINDABLE_SHOWN)
        counts.add(len(findable))
    assert len(counts) > 5 and max(counts) > MAX_FINDABLE_SHOWN


def test_the_page_is_one_document_that_needs_no_key_even_under_a_prefix():
    outer = FastAPI()
    outer.mount("/llm", create_app(light_llm(), api_key="sesame"))
    response = TestClient(outer).get("/llm/")
    assert "window.drawFrame" in response.text and " src=" not in response.text
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert TestClient(outer).get("/llm/state").status_code == 401


def test_the_page_shows_queues_shared_blocks_and_only_its_own_text(page):
    llm, visited = light_llm(max_num_seqs=4), []
    params = SamplingParams(temperature=0, max_tokens=8)
    expected = llm.chat([{"role": "user", "content": PROMPT}], params, False)[0].outputs[0].text
    page.on("request", lambda request: visited.append(request.url))
    with visiting(page, llm) as (gate, url), send_raw(url, {"prompt": "my secret"}):
        wait_until(llm.engine.has_unfinished_requests)
        send(page, prompt=PROMPT, tokens=8)
        see(page, ".waiting .title", "Waiting: 2")
        step(llm, gate, 2)
        see(page, ".pool .title", "of 256 blocks in use, 1 shared")
        see(page, ".note", "waiting for a slot, number 1 in line")
        assert page.locator(".note").all_text_contents()[:3] == ["writing"] * 3
        stranger, *ours = page.locator(".running .request b").all_text_contents()
        assert ours == ["#1", "#2", "#3"] and "#" not in stranger
        with http(url) as client:
            assert "secret" not in page.content() + client.get("/state").text
        gate.open()
        see(page, ".usage", "32 tokens")
        assert page.locator(".text").all_text_contents() == [expected] * 4
        see(page, ".pool .title", " 0 of")
    assert all(address.startswith(url) for address in visited)


@pytest.mark.parametrize(
    ("mode", "fate"), [("recompute", "will be recomputed"), ("swap", "was swapped out")]
)
def test_a_preempted_answer_says_that_it_is_paused_and_why(page, mode, fate):
    # The copies are alike, so with a prefix cache the victim would resume on another's blocks.
    llm = light_llm(max_kv_tokens=256, preemption_mode=mode, enable_prefix_caching=False)
    with visiting(page, llm) as (gate, _):
        send(page, prompt=PROMPT, copies=8, tokens=24)
        wait_until(llm.engine.has_unfinished_requests)
        while not llm.stats.preemptions:
            step(llm, gate)
        see(page, ".answer:last-child .note", f"^paused: .* was full, so it {fate}; .* for memory")
        see(page, ".answer:first-of-type .note", "^writing$")
        free = len(llm.engine.scheduler.kv.pool.free)
        see(
            page,
            ".why",
            f"#8, first in line, waits for memory: its 33 .* 3 blocks, with {free} free",
        )
        gate.open()
        see(page, ".usage", "192 tokens")
        assert "paused" not in page.inner_text("#answers")


@pytest.mark.parametrize("num_tabs", [1, 2])
def test_the_picture_stays_live_however_many_sends_there_are(page, num_tabs):
    llm, tabs = light_llm(), [page]
    if num_tabs == 1:  # as over plain HTTP from another machine
        page.add_init_script("delete Navigator.prototype.locks")
    with visiting(page, llm) as (gate, url):
        if num_tabs == 2:
            tabs.append(page.context.new_page())
            tabs[1].goto(url)
        for count in range(8):
            send(tabs[count * num_tabs // 8], copies=2, tokens=3)
            wait_until(lambda count=count: len(llm.engine.requests) == min(count + 1, 4))
        step(llm, gate)
        for tab in tabs:
            see(tab, ".running .title", "Running: 8")
        wait_until(lambda: " ".join(texts(tabs[-1], ".note")).count("not sent yet") == 8)
        tabs[-1].locator(".sent button").first.click()  # the newest, which has not gone out
        page.locator(".sent button").last.click()  # the oldest: the next takes its connection
        see(page, ".waiting .title", "Waiting: 1")
        gate.open()
        for tab in tabs:
            tab.wait_for_selector(".sent button", state="detached")
        notes = [note for tab in tabs for note in tab.locator(".note").all_text_contents()]
    assert sorted(notes) == ["cut off: Tokens is 3"] * 12 + ["stopped"] * 4


def test_a_hung_server_is_not_shown_as_generating(page):
    llm, hung, healed = light_llm(), threading.Event(), threading.Event()

    def says_so_three_seconds_later():
        page.clock.fast_forward(3000)
        status, note = texts(page, "#status, .note")
        return "hung" in status and "no word" in note and is_faded(page)

    page.clock.install()
    with visiting(page, llm) as (gate, _):
        send(page, copies=1, tokens=3)
        step(llm, gate)
        see(page, ".note", "writing")
        llm.engine.step = lambda: (hung.set(), healed.wait(), gate())[-1]
        try:
            hung.wait()
            wait_until(says_so_three_seconds_later)
        finally:
            healed.set()
        see(page, "#status", "generating")
        assert page.inner_text(".note") == "writing" and not is_faded(page)


def is_faded(page):
    return page.evaluate("getComputedStyle(document.getElementById('live')).opacity < 0.5")


def test_a_stopped_server_is_noticed_and_so_is_another_model_in_its_place(page, tmp_path):
    llm, folder = light_llm(), copy_of_tiny(tmp_path)
    (folder / "chat_template.jinja").unlink()
    with visiting(page, llm) as (gate, url):
        send(page, copies=1)
        step(llm, gate)
        see(page, ".note", "writing")
        assert page.inner_text("#model") == "tiny" and page.is_checked("#chat")
    see(page, ".note", "cut off: the connection to the server was lost")
    see(page, "#status", "cannot be reached. The picture is not live")
    assert is_faded(page) and texts(page, "#model") == [""]
    port = int(url.rpartition(":")[2])
    with background_server(light_llm(folder), port=port, served_model_name="plain"):
        see(page, "#model", "plain")
        assert not page.is_checked("#chat") and page.is_disabled("#chat") and not is_faded(page)
        send(page, tokens=2)
        see(page, ".usage", "2 tokens")


@pytest.mark.parametrize(
    ("key", "pastes"),
    [
        ("sesame", [" sesame\xa0", "“sesame”", "'sesame'\u200b"]),
        ("'芝麻 it's'", ["'芝麻 it's'", "‘芝麻 it’s’ "]),  # noqa: RUF001
    ],
)
def test_a_wrong_key_is_told_from_none_and_a_pasted_one_is_cleaned(page, key, pastes):
    with visiting(page, light_llm(), api_key=key):
        see(page, "#status", "needs its API key")
        for pasted in pastes:
            page.fill("#key", "“wröng 钥匙”")
            see(page, "#status", "key is wrong")
            page.fill("#key", pasted)
            see(page, "#status", "idle")
            assert page.input_value("#key") == key


@pytest.mark.parametrize(
    ("limit", "note"),
    [
        ("max_model_len", "cut off: the model's context of 32 tokens is full"),
        ("max_kv_tokens", "cut off: alone it fills the KV cache of 32 tokens (--max-kv-tokens)"),
    ],
)
def test_an_answer_that_is_cut_off_names_the_limit(page, limit, note):
    llm = light_llm(**{limit: 32})
    with visiting(page, llm) as (gate, _):
        gate.open()
        see(page, "#status", "idle")
        for tokens, expected in (4, "cut off: Tokens is 4"), (5, note):  # the prompt has 28
            send(page, prompt=PROMPT, copies=1, tokens=tokens)
            page.wait_for_selector(".sent button", state="detached")
            assert page.locator(".note").first.text_content() == expected
        page.uncheck("#chat")
        send(page, prompt="They ate berries and told stories all night. The end.")
        see(page, ".sent:first-child .note", "^finished$")


def test_every_copy_has_a_card_of_its_own_and_the_default_pool_is_legible_on_a_phone(page):
    llm = light_llm()
    page.set_viewport_size({"width": 360, "height": 740})
    with visiting(page, llm) as (gate, _):
        send(page, prompt=PROMPT, copies=12)
        step(llm, gate, 2)
        see(page, ".pool .title", "13 of 2,048 blocks")
        seen = page.evaluate("""() => {
            const all = selector => [...document.querySelectorAll(selector)];
            const colours = selector => all(selector).map(e => getComputedStyle(e).borderLeftColor);
            const shared = all('.block[data-state=shared]')[0];
            return {
                cards: colours('.answer'), chips: colours('.running .request'),
                count: shared.querySelector('.count').innerText,
                block: shared.getBoundingClientRect().toJSON(),
                answers: all('.answer')[0].getBoundingClientRect().top,
                width: document.documentElement.scrollWidth,
            };
        }""")
    assert page.locator(".answer b").all_text_contents() == [f"#{n + 1}" for n in range(12)]
    assert len(set(seen["cards"])) == 12 and seen["cards"] == seen["chips"]
    assert seen["count"] == "×12" and seen["block"]["width"] >= 30  # noqa: RUF001
    assert seen["block"]["bottom"] < min(seen["answers"], 740) and seen["width"] == 360


def test_a_phone_shows_a_refusal_and_then_both_queues_however_many_blocks_are_cached(page):
    llm = light_llm(block_size=2, max_num_seqs=12)
    llm.generate([random_ids(300, 0)], exactly(1), use_tqdm=False)
    page.set_viewport_size(PHONE)
    with visiting(page, llm) as (gate, _):
        send(page, prompt="a fox " * 1000)
        see(page, "#error", "leaves no room for an answer")
        assert in_view(page, "#error")
        send(page, prompt=PROMPT, copies=24)
        step(llm, gate, 2)
        see(page, ".waiting .title", "Waiting: 12")
        assert page.locator(".block").count() == 96 and texts(page, "#error") == [""]
        for selector in ".running .request", ".waiting .request", ".why", ".pool .title":
            wait_until(lambda selector=selector: in_view(page, selector))
        assert page.locator(".block").first.get_attribute("data-state") == "shared"
        page.eval_on_selector(".pool", "part => part.scrollTop = 100")
        step(llm, gate)
        see(page, ".running .request", r"28 \+ 3")
        assert page.eval_on_selector(".pool", "part => part.scrollTop") == 100


def test_a_send_to_an_idle_server_shows_no_error_at_any_moment(page):
    watch = """() => new MutationObserver(() => {
        for (const note of document.querySelectorAll('.note')) seen.add(note.className);
    }).observe(document.body, { subtree: true, childList: true, attributes: true })"""
    llm = light_llm()
    with visiting(page, llm) as (gate, _):
        see(page, "#status", "idle")
        page.evaluate("window.seen = new Set()")
        page.evaluate(watch)
        first = "document.getElementById('send').click(), document.querySelector('.note').innerText"
        assert page.evaluate(first) == "sending"
        step(llm, gate)
        see(page, ".note", "writing")
        assert page.evaluate("[...seen]") == ["note"]


def test_a_full_queue_refuses_a_send_and_leaves_the_others_alone(page):
    llm = light_llm(max_num_seqs=2)
    with visiting(page, llm, max_queue=1) as (gate, _):
        send(page, copies=3, tokens=3)
        wait_until(llm.engine.has_unfinished_requests)
        send(page, copies=1)
        for selector in "#error", ".sent:first-child .note.bad":
            see(page, selector, "the queue is full: 3 of 3 places")
        gate.open()
        see(page, ".usage", "^9 tokens")
        send(page)
        see(page, ".usage", "^3 tokens")
        assert texts(page, "#error") == [""]


def test_a_failed_engine_is_named_on_the_card_and_the_picture_is_not_live(page):
    llm = light_llm()
    with visiting(page, llm) as (gate, _):
        send(page, copies=1)
        step(llm, gate)
        see(page, ".note", "writing")
        llm.engine.step = lambda: 1 / 0
        for selector in ".note.bad", "#error", "#status":
            see(page, selector, "the engine has failed with ZeroDivisionError")
        assert is_faded(page) and page.inner_text(".text")
        send(page)
        see(page, ".sent:first-child .note.bad", "the engine has failed")


def test_markup_stays_text(page):
    llm = light_llm()
    step = llm.engine.step

    def step_and_write_markup():  # the bundled model knows no HTML
        outputs = step()
        for output in outputs:
            output.outputs[0].text = MARKUP + output.outputs[0].text
        return outputs

    llm.engine.step = step_and_write_markup
    with visiting(page, llm, served_model_name=MARKUP) as (gate, _):
        gate.open()
        page.fill("#prompt", MARKUP)
        page.fill("#tokens", "2")
        page.press("#prompt", "Control+Enter")
        see(page, ".usage", "tokens")
        see(page, "#status", "idle")
        for selector in ".text", ".asked", "#model":
            assert page.locator(selector).first.text_content().startswith(MARKUP)
        assert page.locator("img").count() == 0 and page.title() == "stepllm"
