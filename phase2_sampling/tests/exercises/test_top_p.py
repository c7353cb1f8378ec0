"""`keep_top_p`."""

import pytest
import torch

from ...stepllm.sampling.filters import keep_top_p
from .rows import NoLongSort, filtered, times

ROW = [16, 8, 4, 3, 1]  # the sum is 32


@pytest.mark.parametrize(
    ("share", "count"),
    [(0, 1), (1e-12, 1), (0.5, 1), (0.501, 2), (0.875, 3), (0.876, 4), (0.96875, 4), (0.97, 5)],
)
def test_token_that_reaches_the_share_is_the_last_to_stay(share, count):
    assert filtered(keep_top_p, [ROW], [share]) == [ROW[:count] + [0] * (5 - count)]


def test_share_is_of_each_rows_own_sum():
    rows = [times(2**40, ROW), [0, 1, 2, 3, 4], times(2**-40, ROW)]
    expected = [times(2**40, [16, 8, 4, 0, 0]), [0, 0, 0, 3, 4], times(2**-40, [16, 8, 0, 0, 0])]
    assert filtered(keep_top_p, rows, [0.8, 0.5, 0.6]) == expected


def test_tokens_that_tie_with_the_last_stay():
    rows = [[9, 2, 2, 2, 1], [4, 4, 4, 3, 1], [3, 3, 3, 3, 3], [4, 4, 4, 3, 1]]
    expected = [[9, 2, 2, 2, 0], [4, 4, 4, 0, 0], [3, 3, 3, 3, 3], [4, 4, 4, 3, 0]]
    assert filtered(keep_top_p, rows, [0.6, 0, 0.3, 0.8]) == expected


def test_share_of_one_keeps_even_a_tail_too_small_to_change_the_sum():
    row = [3, 1, 2**-60, 2**-100, 0]
    assert filtered(keep_top_p, [row], [1.0]) == [row]
    assert filtered(keep_top_p, [row] * 3, [1.0, 0.5, 1]) == [row, [3, 0, 0, 0, 0], row]


def test_flat_row_keeps_hundreds_of_tokens():
    row = list(range(1000, 0, -1))  # the best 500 have 74.98% of the sum
    assert filtered(keep_top_p, [row], [0.75]) == [row[:501] + [0] * 499]


def test_tokens_that_are_barely_above_the_floor_can_be_needed():
    row = [480, *range(55, 40, -1)]  # the sum is 1,200, and half of the mean is 37.5
    assert filtered(keep_top_p, [row], [0.5]) == [row[:4] + [0] * 12]


@pytest.mark.parametrize(("share", "kept", "candidates"), [(0, 1, 1), (0.75, 1, 3), (0.875, 2, 4)])
def test_only_the_candidates_of_rows_with_a_share_below_one_are_sorted(share, kept, candidates):
    row = [206, 20, 10, 6, 3.5, 3.5, 3.5, 3.5]  # the mean is 32
    probs = torch.tensor([row, [1.0] * 8, times(2**-10, row)])
    with NoLongSort(candidates):
        keep_top_p(probs, [share, 1, share])
    assert probs.count_nonzero(dim=-1).tolist() == [kept, 8, kept]
