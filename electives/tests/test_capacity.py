"""Load at a fixed rate, against any server: the clock is honest, and a bad answer earns nothing."""

import json
import statistics
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from ..stepllm import LLM
from ..stepllm.bench import (
    EngineDriver,
    HttpDriver,
    Load,
    Run,
    Timing,
    benchmark,
    load_results,
    plot_latency,
    save_results,
    table,
)
from ..stepllm.cli import main
from ..stepllm.server import background_server
from .commands import assert_refused, stepllm
from .runs import SHARED, SMALL, SMALL_FLAGS, known_timings


@pytest.fixture
def traced():
    with LLM(attention_backend="reference", trace=True) as llm:
        yield llm


@pytest.fixture
def known_run():
    refused = Timing(10, 9, 0, finished=20, error="HTTP 429")
    return Run(SMALL, Load(concurrency=4), 0, [*known_timings(), refused])


@contextmanager
def stub_server(reply):
    """Someone else's server. `reply` turns a request's body into a status, or a list of chunks."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.respond(200, "application/json", '{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"]})
            if isinstance(chunks := reply(body), int):
                return self.respond(chunks, "text/plain", "\x1b[2Jbusy")
            events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
            self.respond(200, "text/event-stream", f": ping\n\n{events}data: [DONE]\n\n")

        def respond(self, status, kind, text):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def piece(text, finish_reason=None):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def answer(body, extra=0):
    """As llama.cpp streams: fewer chunks than tokens, then an empty one that has the usage."""
    usage = {"completion_tokens": body["max_tokens"] + extra}
    return [piece("a"), piece("狐"), piece("", "length") | {"usage": usage}]


def test_gaps_between_arrivals_are_exponential():
    gaps = np.diff(Load(rate=4).arrivals(5000))
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)


def test_arrivals_start_at_zero_and_are_the_same_in_every_run():
    times = Load(rate=4).arrivals(9)
    assert (len(times), times[0]) == (9, 0) and times == sorted(times) == Load(rate=4).arrivals(9)
    assert Load().arrivals(3) == Load(concurrency=2).arrivals(3) == [0, 0, 0]


@pytest.mark.parametrize("over_http", [False, True])
def test_at_a_rate_the_clock_starts_when_a_request_is_due(over_http, traced):
    load = Load(rate=50)
    if over_http:
        with stub_server(answer) as (url, _):
            run = HttpDriver(url, 100).run(SMALL, load)
    else:
        run = EngineDriver(traced).run(SMALL, load)
    assert [timing.sent for timing in run.timings] == load.arrivals(6)
    assert all(timing.chunk_times[0] > timing.sent for timing in run.timings)


def test_over_http_the_counts_are_the_engines_own(traced):
    with background_server(traced) as url:
        run = HttpDriver(f"{url}/v1/", 768).run(SHARED, Load(1))
    assert not run.failures and run.summary()["output_tokens"] == traced.stats.generated_tokens
    assert [timing.cached_tokens for timing in run.timings] == [0, 32, 32, 32]
    assert max(len(step.computed) for step in traced.trace) == 1


@pytest.mark.parametrize("extra", [0, 2])
def test_tokens_are_counted_from_usage_and_never_above_what_was_asked(extra):
    with stub_server(lambda body: answer(body, extra)) as (url, requests):
        driver = HttpDriver(url, 100, api_key="k", extra_body={"top_k": None, "more": 1})
        run = driver.run(SMALL, Load(1))
    jobs = SMALL.jobs(100)
    assert run.summary()["output_tokens"] == sum(job.max_tokens for job in jobs)
    assert all(len(timing.chunk_times) == 2 for timing in run.timings)
    assert run.cache_hit_rate is None
    assert [request["prompt"] for request in requests] == [job.prompt_token_ids for job in jobs]
    sent = {"model": "theirs", "ignore_eos": True, "temperature": 0, "key": "Bearer k", "more": 1}
    assert sent.items() <= requests[0].items() and "top_k" not in requests[0]


def test_concurrent_clients_really_are_in_flight_together():
    together = threading.Barrier(3, timeout=60)
    with stub_server(lambda body: answer(body, together.wait())) as (url, _):
        assert not HttpDriver(url, 100).run(SMALL, Load(3)).failures


def test_a_refused_request_counts_towards_the_duration_and_nothing_else(known_run):
    assert known_run.latencies() == replace(known_run, timings=known_timings()).latencies()
    assert (known_run.throughput, known_run.summary()["failed"]) == (8 / 20, 2)
    assert "1 failed at 4 at a time: HTTP 429" in table([known_run])


@pytest.mark.parametrize(
    "reply, cause",
    [
        (lambda body: answer(body, -1), "too short"),
        (lambda body: 429, "HTTP 429:  [2Jbusy"),
        (lambda body: [piece("a")], "ended before the answer did"),
        (lambda body: [piece("a", "length")], "no usage"),
        (lambda body: [piece("a"), {"error": {"message": "on fire"}}], "on fire"),
        (lambda body: ["nonsense"], "AttributeError"),
    ],
)
def test_a_bad_answer_is_a_failure_and_earns_nothing(reply, cause):
    with stub_server(reply) as (url, _):
        run = HttpDriver(url, 100).run(SMALL, Load(2))
        with pytest.raises(ValueError, match="the warm-up failed"):
            benchmark(HttpDriver(url, 100), SMALL)
    assert (run.throughput, run.failures.total()) == (0, 6)
    assert cause in table([run])


@pytest.mark.parametrize("url", ["", "no-scheme:80", "http://a:b", "http://me:secret@127.0.0.1"])
def test_an_unusable_url_is_refused_before_anything_is_sent(url):
    with pytest.raises(ValueError, match="URL"):
        HttpDriver(url, 100, model="any")


def test_failures_fail_the_command_but_the_results_are_kept(tmp_path, capsys):
    results, replies = tmp_path / "results.json", iter([0, 0, 0, 0, -1, 0])  # three warm up
    (tmp_path / "config.json").write_text('{"vocab_size": 5}', encoding="utf-8")  # and no weights
    with stub_server(lambda body: answer(body, next(replies))) as (url, requests):
        flags = ["--url", url, "--output", str(results), *SMALL_FLAGS]
        assert main(["bench", str(tmp_path), *flags]) == 1
    assert "1 of 3 requests failed" in capsys.readouterr().err
    assert load_results(results)[0].failures.total() == 1
    assert all(max(request["prompt"]) < 5 for request in requests)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("bench --rate 0", "rate must be"),
        ("bench --rate 1 --concurrency 2", "not allowed with"),
        ("bench --vocab-size 9", "needs --url"),
        ("bench --url nonsense", "--attention-backend has no effect with --url"),
    ],
)
def test_flags_that_make_no_load_give_one_line(line, cause):
    assert_refused(stepllm(*line.split()), cause)


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_the_plot_shows_each_load_and_may_replace_an_earlier_plot(name, known_run, tmp_path):
    alone = replace(known_run, load=Load(1), timings=known_run.timings[:1])
    plot_latency([alone], tmp_path / name)
    figure = plot_latency([known_run, alone], tmp_path / name)
    (ttft,) = [axes for axes in figure.axes if axes.get_title() == "Time to first token"]
    assert ttft.lines[0].get_xydata().tolist() == [[1, 1000], [4, 2000]]


def test_saved_results_are_whole_and_can_be_plotted(known_run, tmp_path):
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    save_results(results, [known_run])
    assert load_results(results) == [known_run]
    assert main(["bench", "--report", str(results), "--plot", str(plot)]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_somebodys_picture_stops_the_command_before_it_measures(tmp_path, capsys):
    path = tmp_path / "holiday.png"
    path.write_bytes(b"\x89PNG precious")
    assert main(["bench", "--attention-backend", "reference", "--plot", str(path)]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "not overwritten" in err and path.read_bytes() == b"\x89PNG precious"
