"""The benchmark sends what it says, counts what came back, and never flatters a failure."""

import random

import numpy as np
import pytest

from ..stepllm import LLM
from ..stepllm.bench import (
    WORKLOADS,
    EngineDriver,
    Load,
    Run,
    Timing,
    benchmark,
    percentile,
    table,
)
from .commands import assert_refused, stepllm
from .runs import SHARED, SMALL, known_timings


@pytest.fixture
def traced():
    with LLM(attention_backend="reference", trace=True) as llm:
        yield llm


@pytest.fixture
def known_run():
    return Run(SMALL, Load(concurrency=4), 0, known_timings())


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


def test_figures_come_from_timestamps_and_leave_failures_out(known_run):
    assert known_run.latencies() == {
        "ttft": [1, 3],
        "tpot": [2, 1],
        "itl": [1, 3, 4],
        "total": [5, 7],
    }
    summary = known_run.summary()
    assert (summary["completed"], summary["failed"], summary["ttft"]["p50"]) == (2, 1, 2)
    assert (known_run.throughput, known_run.cache_hit_rate) == (8 / 10, 10 / 40)
    assert "1 failed at 4 at a time: the answer was too short" in table([known_run])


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


def test_neither_the_warm_up_nor_an_earlier_run_fills_the_cache(traced):
    runs = benchmark(EngineDriver(traced), SHARED, [Load(1), Load(1)])
    assert [[t.cached_tokens for t in run.timings] for run in runs] == [[0, 32, 32, 32]] * 2


@pytest.mark.parametrize(
    "line, cause",
    [
        ("bench --concurrency 0", "concurrency must be"),
        ("bench --workload offline", "max_model_len is 1024"),
    ],
)
def test_a_workload_that_cannot_run_gives_one_line(line, cause):
    assert_refused(stepllm(*line.split()), cause)


def test_the_command_has_a_column_for_each_load():
    status, out, _ = stepllm("bench", "--workload", "single", "--concurrency", "1,2")
    rows = {line[:17].strip(): line[17:].split() for line in out.splitlines()}
    assert status == 0 and rows["output tokens"] == ["64", "64"]
