"""`keep_min_p`."""

import pytest

from ...stepllm.sampling.filters import keep_min_p
from .rows import filtered, times

ROW = [16, 8, 4, 3, 1]


@pytest.mark.parametrize(
    ("fraction", "count"), [(1, 1), (0.251, 2), (0.25, 3), (0.0626, 4), (0.0625, 5)]
)
def test_token_exactly_at_the_fraction_stays(fraction, count):
    assert filtered(keep_min_p, [ROW], [fraction]) == [ROW[:count] + [0] * (5 - count)]


def test_fraction_is_of_each_rows_own_best():
    rows = [times(2**40, ROW), [0, 1, 2, 3, 4], times(2**-40, ROW)]
    expected = [times(2**40, [16, 8, 4, 0, 0]), [0, 0, 0, 3, 4], times(2**-40, [16, 8, 0, 0, 0])]
    assert filtered(keep_min_p, rows, [0.2, 0.6, 0.3]) == expected


def test_tokens_that_tie_share_one_fate():
    rows = [[8, 8, 8, 7, 0], [8, 2, 2, 2, 1], [8, 2, 2, 2, 1]]
    expected = [[8, 8, 8, 0, 0], [8, 2, 2, 2, 0], [8, 0, 0, 0, 0]]
    assert filtered(keep_min_p, rows, [1.0, 0.25, 0.5]) == expected


def test_fraction_of_zero_keeps_everything():
    row = [3, 1, 2**-100, 0]
    assert filtered(keep_min_p, [row], [0.0]) == [row]
    assert filtered(keep_min_p, [row] * 3, [0.0, 1e-9, 0]) == [row, [3, 1, 0, 0], row]
