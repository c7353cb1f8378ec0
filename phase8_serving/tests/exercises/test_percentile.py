"""`percentile`."""

import random

import numpy as np
import pytest

from ...stepllm.bench import percentile
from ..helpers import SEED


def test_the_ends_are_the_least_and_the_greatest_of_any_number_of_values():
    rng = random.Random(SEED)
    for size in range(1, 40):
        values = tuple(rng.uniform(-1000, 1000) for _ in range(size))
        assert percentile(values, 0) == pytest.approx(min(values))
        assert percentile(values, 100) == pytest.approx(max(values))


def test_equal_values_each_take_a_place():
    values = [0, 1000, 0, 0, 0]
    assert [percentile(values, p) for p in (50, 75, 87.5)] == pytest.approx([0, 0, 500])
    assert percentile([0], 50) == 0


@pytest.mark.parametrize("p", [0.5, 1, 33.3, 99, 99.9])
def test_values_far_apart_and_of_both_signs_agree_with_numpy(p):
    values = [-1e6, -300, -2, 0, 0.5, 40, 1e4, 1e9]
    random.Random(SEED).shuffle(values)
    assert percentile(values, p) == pytest.approx(np.percentile(values, p))


@pytest.mark.parametrize("values, p", [([1, 2, 3], -0.01), ([1, 2, 3], 100.01), ((), 0), ([], 100)])
def test_a_p_just_out_of_range_is_refused_and_so_are_the_ends_of_nothing(values, p):
    with pytest.raises(ValueError):
        percentile(values, p)
