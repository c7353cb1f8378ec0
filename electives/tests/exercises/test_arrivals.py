"""`Load.arrivals`. Each margin is 7 standard deviations or more, so any generator will do."""

import numpy as np
import pytest

from ...stepllm.bench import Load

MANY = 20_000


@pytest.mark.parametrize("rate", [0.05, 4, 3000])
def test_the_gaps_are_exponential_at_the_rate(rate):
    gaps = np.diff(Load(rate=rate).arrivals(MANY)) * rate  # in units of the mean gap
    assert gaps.min() >= 0 and gaps.mean() == pytest.approx(1, abs=0.05)
    shares = [np.mean(gaps > length) for length in (0.1, 0.5, 1, 2, 3)]
    assert shares == pytest.approx([0.905, 0.607, 0.368, 0.135, 0.050], abs=0.025)


def test_one_gap_says_nothing_of_the_next():
    gaps = np.diff(Load(rate=4).arrivals(MANY))
    assert abs(np.corrcoef(gaps[:-1], gaps[1:])[0, 1]) < 0.05


@pytest.mark.parametrize("load", [Load(rate=0.5), Load(), Load(concurrency=3)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 50])
def test_there_is_a_time_for_each_request_and_the_first_is_zero(load, count):
    times = load.arrivals(count)
    assert (len(times), times[0]) == (count, 0)
    assert len(set(times)) == (count if load.rate else 1)


def test_one_load_gives_the_same_times_at_every_call():
    load = Load(rate=7)
    first = list(load.arrivals(20))
    Load(rate=2).arrivals(5)
    assert load.arrivals(20) == first
