"""The recording tells each step as it was, in bounded memory, and holds nobody's text."""

import json
import tracemalloc
from collections import Counter

import pytest

from ..stepllm.server import background_server, recorder
from ..stepllm.server.page import live_frame
from ..stepllm.server.recorder import Recorder, play_back
from .browser import browser, light_llm, page, see, send, step, visiting  # noqa: F401
from .helpers import exactly, random_ids
from .scripted import scripted_llm
from .serving import TEXT, http, wait_until

# ruff: noqa: F811  (a test's argument names an imported fixture)

# A sample's life: the events that may follow each.
NEXT = {
    None: {"arrived", "forked", "admitted", "ended"},
    "arrived": {"admitted", "ended"},
    "preempted": {"resumed", "ended"},
    "ended": set(),
} | dict.fromkeys(["admitted", "forked", "resumed"], {"preempted", "ended"})


def arrive(recording, name, prompt, params):
    request = recording.engine.new_request(name, prompt, params)
    recording.arriving(request)
    recording.engine.enqueue(request)


def run_out(recording):
    """Return the live frame after each step."""
    live = []
    while recording.engine.has_unfinished_requests():
        recording.engine.step()
        recording.stepped()
        live.append(json.loads(json.dumps(live_frame(recording.engine))))
    return live


def played(recording):
    return json.loads(play_back(*recording.copy()))


def events_of(frames, kind):
    return [event for frame in frames for event in frame["events"] if event["kind"] == kind]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preemption_mode": "swap"},
        {"preemption_mode": "swap", "async_scheduling": True},
        {"speculative_model": "ngram"},
    ],
    ids=str,
)
def test_the_frames_are_the_live_ones_and_their_events_add_up(options):
    small = {"block_size": 4, "max_kv_tokens": 48, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    llm = light_llm(**small, **options)
    recording, stats = Recorder(llm.engine), llm.stats
    for name, n, max_tokens in ("a", 3, 14), ("b", 1, 9), ("c", 6, 7), ("d", 2, 1):
        arrive(recording, name, [7, 8, 9] * 4 + [7, 8], exactly(max_tokens, n=n))
    live = run_out(recording)
    frames = played(recording)["frames"]
    assert [{key: frame[key] for key in live[0]} for frame in frames] == live

    last = {}
    for event in (e for frame in frames for e in frame["events"] if e["kind"] != "copied"):
        sample = event["id"], event["index"]
        assert event["kind"] in NEXT[last.get(sample)]
        last[sample] = event["kind"]
    assert Counter(last.values()) == {"ended": 12}
    assert {event["reason"] for event in events_of(frames, "ended")} == {"length"}
    preempted, resumed = events_of(frames, "preempted"), events_of(frames, "resumed")
    assert len(preempted) == len(resumed) == stats.preemptions > 0
    for events in preempted, resumed:
        assert sum(event["swapped"] for event in events) == stats.swap_outs
    starts = events_of(frames, "admitted") + resumed
    assert sum(event["cached_tokens"] for event in starts) == stats.cached_tokens > 0
    assert events_of(frames, "forked") and any(e["id"] for e in events_of(frames, "copied"))

    def total(name):
        return sum(entry[name] for frame in frames for entry in frame["batch"])

    assert total("tokens") == stats.computed_tokens - stats.discarded_tokens
    assert total("generated") == stats.generated_tokens - 8  # a fork's first is in no chunk
    assert (total("drafts"), total("accepted")) == (stats.draft_tokens, stats.accepted_tokens)


def test_a_long_stretch_keeps_its_end_within_the_limit_and_the_next_starts_afresh(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BYTES", 200_000)
    recording = Recorder(scripted_llm(block_size=2).engine)
    for seed in range(8):
        arrive(recording, str(seed), random_ids(100, seed), exactly(60))
    tracemalloc.start()
    try:
        steps = len(run_out(recording))
        frames, dropped = (played(recording)[key] for key in ("frames", "dropped"))
        before = tracemalloc.get_traced_memory()[0]
        arrive(recording, "later", [1], exactly(2))
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 100_000 < freed < 200_000
    assert dropped and [frame["step"] for frame in frames] == list(range(dropped + 1, steps + 1))
    run_out(recording)
    assert len(played(recording)["frames"]) == 2 and played(recording)["dropped"] == 0


def test_the_replay_needs_the_key_and_is_the_same_whatever_the_text():
    """Every name that a client can choose differs too. Only the server's random ids may show."""
    replays = []
    for seed, secret in enumerate(["one secret", "another"]):
        with background_server(light_llm(), api_key="k") as url, http(url) as client:
            assert client.get("/replay").status_code == 401
            client.headers.update({"authorization": "Bearer k", "x-request-id": secret})
            assert client.get("/replay").json() == {"frames": [], "dropped": 0}
            body = {"prompt": random_ids(20, seed), "max_tokens": 4, "n": 2, "ignore_eos": True}
            body |= {"user": secret, "metadata": {"id": secret}, "stop": secret}
            reply = client.post(TEXT, json=body).json()
            assert secret not in reply["id"]
            replays.append(client.get("/replay").text.replace(reply["id"], "ID"))
    assert replays[0] == replays[1] and len(json.loads(replays[0])["frames"]) == 4


def test_the_page_replays_a_preemption_and_says_when_the_start_is_missing(page, monkeypatch):
    llm = light_llm(max_kv_tokens=64)
    with visiting(page, llm) as (gate, _):
        page.click("#replay")
        see(page, "#extent", "nothing to replay")
        send(page, copies=3)
        wait_until(llm.engine.has_unfinished_requests)
        while not llm.stats.preemptions:
            step(llm, gate)
        see(page, "#live .waiting", "paused")
        page.click(".sent button")
        wait_until(lambda: not llm.engine.has_unfinished_requests())
        page.click("#replay")
        see(page, "#player .sentences", "#1 arrived with a prompt of 28 tokens")
        assert "cut short" not in page.inner_text("#extent") and not page.is_visible("#live")
        assert "panda" not in page.inner_html("#recording")
        page.keyboard.press("End")
        assert page.inner_text(".sentences").count("was cancelled") == 3
        assert "0 of 4 blocks" in page.inner_text("#player .pool")
        page.keyboard.press("ArrowLeft")
        assert "#3 was preempted: the pool was full" in page.inner_text(".sentences")

        monkeypatch.setattr(recorder, "MAX_BYTES", 1)
        gate.open()
        send(page, copies=1, tokens=5)
        see(page, ".usage", "5 tokens")
        assert page.is_visible("#live")
        page.click("#replay")
        see(page, "#extent", "cut short: the first 4 did not fit")
