"""The benchmark sends what it says, counts what came back, and never flatters a failure."""

import json
import random
import statistics
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from ..stepllm import LLM
from ..stepllm.bench import (
    WORKLOADS,
    EngineDriver,
    HttpDriver,
    Load,
    Run,
    Timing,
    Workload,
    benchmark,
    load_results,
    percentile,
    plot_latency,
    save_results,
    table,
)
from ..stepllm.cli import main
from ..stepllm.server import background_server

SMALL = Workload(num_requests=6, prompt_len=(4, 12), output_len=(3, 9))
SHARED = Workload(num_requests=4, prompt_len=(8, 8), output_len=(4, 4), shared_len=32)
SMALL_FLAGS = ["--num-requests", "3", "--prompt-len", "4-12", "--output-len", "4"]


@pytest.fixture
def traced():
    with LLM(attention_backend="reference", trace=True) as llm:
        yield llm


@pytest.fixture
def known_run():
    """Two answers, one that ended early, and one error."""
    timings = [
        Timing(10, 3, 0, chunk_times=[1, 2, 5], finished=5, output_tokens=3, cached_tokens=0),
        Timing(30, 5, 1, chunk_times=[4, 8], finished=8, output_tokens=5, cached_tokens=10),
        Timing(10, 9, 0, chunk_times=[0.1, 0.2], finished=0.2, output_tokens=2),
        Timing(10, 9, 0, finished=10, error="HTTP 429"),
    ]
    return Run(SMALL, Load(concurrency=4), 0, timings)


def test_percentile_interpolates_between_the_sorted_values():
    values = [40, 10, 30, 20]
    assert [percentile(values, p) for p in (0, 25, 50, 100)] == [10, 17.5, 25, 40]
    assert values == [40, 10, 30, 20]
    assert percentile([7], 99) == 7


def test_percentile_agrees_with_numpy():
    rng = random.Random(0)
    for size in range(1, 60):
        values, p = [rng.expovariate(1) for _ in range(size)], rng.uniform(0, 100)
        assert percentile(values, p) == pytest.approx(np.percentile(values, p))


@pytest.mark.parametrize("values, p", [([], 50), ([1], -1), ([1], 101)])
def test_percentile_refuses_what_has_no_answer(values, p):
    with pytest.raises(ValueError):
        percentile(values, p)


def test_mixed_draws_a_length_then_ids_then_an_output_length():
    rng, jobs = random.Random(0), WORKLOADS["mixed"].jobs(49152)
    assert len(jobs) == 32
    for job in jobs:
        assert job.prompt_token_ids == [rng.randrange(49152) for _ in range(rng.randint(12, 128))]
        assert job.max_tokens == rng.randint(12, 128)


def test_another_seed_is_the_same_work_with_other_prompts():
    first, second = (WORKLOADS["shared_prefix"].jobs(768, seed) for seed in (0, 1))
    assert len({tuple(job.prompt_token_ids[:384]) for job in first + second}) == 2
    for a, b in zip(SMALL.jobs(768, 0), SMALL.jobs(768, 1), strict=True):
        assert (len(a.prompt_token_ids), a.max_tokens) == (len(b.prompt_token_ids), b.max_tokens)
        assert a.prompt_token_ids != b.prompt_token_ids


def test_gaps_between_arrivals_are_exponential():
    gaps = np.diff(Load(rate=4).arrivals(5000))
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)


def test_arrivals_start_at_zero_and_are_the_same_in_every_run():
    times = Load(rate=4).arrivals(9)
    assert (len(times), times[0]) == (9, 0) and times == sorted(times) == Load(rate=4).arrivals(9)
    assert Load().arrivals(3) == Load(concurrency=2).arrivals(3) == [0, 0, 0]


def test_figures_come_from_timestamps_and_leave_failures_out(known_run):
    assert known_run.latencies() == {
        "ttft": [1, 3],
        "tpot": [2, 1],
        "itl": [1, 3, 4],
        "total": [5, 7],
    }
    summary = known_run.summary()
    assert (summary["completed"], summary["failed"], summary["ttft"]["p50"]) == (2, 2, 2)
    assert (known_run.throughput, known_run.cache_hit_rate) == (8 / 10, 10 / 40)
    assert "1 failed at 4 at a time: HTTP 429" in table([known_run])


def test_an_answer_that_came_in_one_piece_has_no_time_per_token():
    timings = [
        Timing(10, 1, 1, chunk_times=[3], finished=3, output_tokens=1),
        Timing(10, 4, 1, chunk_times=[5], finished=6, output_tokens=4),
    ]
    latencies = Run(SMALL, Load(), 0, timings).latencies()
    assert latencies == {"ttft": [2, 4], "tpot": [], "itl": [], "total": [2, 5]}


@pytest.mark.parametrize("concurrency, batch", [(1, 1), (3, 3), (None, 6)])
def test_the_engine_gets_as_many_requests_as_the_load_says(concurrency, batch, traced):
    run = EngineDriver(traced).run(SMALL, Load(concurrency))
    assert max(len(step.computed) for step in traced.trace) == batch
    assert not run.failures and run.summary()["output_tokens"] == traced.stats.generated_tokens
    assert all(len(timing.chunk_times) == timing.max_tokens for timing in run.timings)
    assert run.kv_utilization == traced.stats.kv_utilization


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


def test_neither_the_warm_up_nor_an_earlier_run_fills_the_cache(traced):
    runs = benchmark(EngineDriver(traced), SHARED, [Load(1), Load(1)])
    assert [[t.cached_tokens for t in run.timings] for run in runs] == [[0, 32, 32, 32]] * 2


def test_over_http_the_counts_are_the_engines_own(traced):
    with background_server(traced) as url:
        run = HttpDriver(f"{url}/v1/", 768).run(SHARED, Load(1))
    assert not run.failures and run.summary()["output_tokens"] == traced.stats.generated_tokens
    assert [timing.cached_tokens for timing in run.timings] == [0, 32, 32, 32]
    assert max(len(step.computed) for step in traced.trace) == 1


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


def test_the_command_saves_results_that_it_can_show_again(tmp_path, capsys):
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    flags = [*SMALL_FLAGS, "--concurrency", "1,3", "--attention-backend", "reference"]
    assert main(["bench", *flags, "--output", str(results)]) == 0
    printed = capsys.readouterr().out
    assert main(["bench", "--report", str(results), "--plot", str(plot)]) == 0
    assert capsys.readouterr().out == printed and plot.read_bytes().startswith(b"\x89PNG")
    saved = json.loads(results.read_bytes())
    assert (saved["version"], saved["setup"]["model"]) == (1, "tiny")
    assert [run["summary"]["output_tokens"] for run in saved["runs"]] == [12, 12]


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
    "change, cause",
    [({"version": 2}, "version 2"), ({"format": "x"}, "not a result"), ({"runs": [{}]}, "damaged")],
)
def test_results_that_we_cannot_read_are_refused_and_kept(change, cause, known_run, tmp_path):
    path = tmp_path / "results.json"
    for _ in range(2):  # our own results may be replaced
        save_results(path, [known_run])
    assert load_results(path) == [known_run]
    changed = json.loads(path.read_bytes()) | change
    path.write_text(json.dumps(changed), encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        load_results(path)
    with pytest.raises(ValueError, match="not overwritten"):
        save_results(path, [known_run])
    assert json.loads(path.read_bytes()) == changed


@pytest.mark.parametrize("flag", ["--output", "--plot"])
def test_an_unrelated_file_stops_the_command_before_it_measures(flag, tmp_path, capsys):
    path = tmp_path / "holiday.png"
    path.write_bytes(b"\x89PNG precious")
    assert main(["bench", "--attention-backend", "reference", flag, str(path)]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "not overwritten" in err and path.read_bytes() == b"\x89PNG precious"


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_the_plot_shows_each_load_and_may_replace_an_earlier_plot(name, known_run, tmp_path):
    alone = replace(known_run, load=Load(1), timings=known_run.timings[:1])
    plot_latency([alone], tmp_path / name)
    figure = plot_latency([known_run, alone], tmp_path / name)
    (ttft,) = [axes for axes in figure.axes if axes.get_title() == "Time to first token"]
    assert ttft.lines[0].get_xydata().tolist() == [[1, 1000], [4, 2000]]
