"""`Run.latencies`."""

import pytest

from ...stepllm.bench import WORKLOADS, Load, Run, Timing
from ..helpers import SEED


def timing(sent, chunk_times, finished, tokens, max_tokens=1):
    sent, finished, *chunk_times = (SEED % 100 + t for t in (sent, finished, *chunk_times))
    return Timing(10, max_tokens, sent, chunk_times, finished, tokens)


def assert_latencies(timings, **expected):
    latencies = Run(WORKLOADS["mixed"], Load(), 0, timings).latencies()
    assert latencies == {name: pytest.approx(values) for name, values in expected.items()}


def test_tpot_runs_to_the_finish_and_counts_the_tokens_that_came():
    stream = timing(sent=1, chunk_times=[4, 5, 12], finished=24, tokens=6, max_tokens=3)
    assert_latencies([stream], ttft=[3], tpot=[4], itl=[1, 7], total=[23])


def test_two_chunks_and_two_tokens_are_enough_even_at_the_same_moment():
    assert_latencies([timing(0, [2, 7], 7, tokens=2)], ttft=[2], tpot=[5], itl=[5], total=[7])
    assert_latencies([timing(0, [0, 0], 0, tokens=2)], ttft=[0], tpot=[0], itl=[0], total=[0])


def test_one_token_in_several_chunks_has_no_gaps():
    assert_latencies([timing(1, [3, 4, 6], 9, tokens=1)], ttft=[2], tpot=[], itl=[], total=[8])


def test_the_lists_keep_the_requests_order_and_no_gap_spans_two_requests():
    timings = [
        timing(500, [530, 590, 600], 600, tokens=3),
        timing(7, [8], 9, tokens=5),
        timing(0, [100, 102], 103, tokens=4),
        timing(20, [25, 55, 56, 76], 85, tokens=4),
    ]
    assert_latencies(
        timings,
        ttft=[30, 1, 100, 5],
        tpot=[35, 1, 20],
        itl=[60, 10, 2, 30, 1, 20],
        total=[100, 2, 103, 65],
    )


def test_requests_that_ended_early_are_in_no_list():
    timings = [
        timing(0, [], 1, tokens=0),
        timing(0, [1, 2, 3], 3, tokens=3, max_tokens=4),
    ]
    assert_latencies(timings, ttft=[], tpot=[], itl=[], total=[])
