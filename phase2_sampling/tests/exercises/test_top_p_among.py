"""`keep_top_p_among`."""

import pytest
import torch

from ...stepllm.sampling.filters import keep_top_p_among
from .rows import NoLongSort, filtered, times

ROW = [8, 4, 3, 1, 0, 0]  # the sum is 16


@pytest.mark.parametrize("count", [4, 5, 6])
@pytest.mark.parametrize(
    ("share", "kept"), [(0, 1), (0.5, 1), (0.501, 2), (0.75, 2), (0.9375, 3), (0.94, 4)]
)
def test_token_that_reaches_the_share_is_the_last_to_stay(share, kept, count):
    assert filtered(keep_top_p_among, [ROW], [share], count) == [ROW[:kept] + [0] * (6 - kept)]


def test_share_is_of_each_rows_own_sum():
    rows = [times(2**40, ROW), [0, 0, 0, 2, 3, 5], times(2**-40, ROW)]
    expected = [times(2**40, [8, 4, 3, 0, 0, 0]), [0, 0, 0, 0, 3, 5], [2**-37, 0, 0, 0, 0, 0]]
    assert filtered(keep_top_p_among, rows, [0.8, 0.6, 0.4], 4) == expected


def test_ties_beyond_the_count_add_to_the_sum_and_share_one_fate():
    row = [6, 4, 2, 2, 2, 0]
    kept = filtered(keep_top_p_among, [row] * 4, [0.45, 0.625, 0.7, 0.99], 3)
    assert kept == [[6, 4, 0, 0, 0, 0], [6, 4, 0, 0, 0, 0], row, row]


def test_count_of_one_keeps_the_best_and_its_ties():
    rows = [[5, 0, 0, 0], [2, 2, 2, 0]]
    assert filtered(keep_top_p_among, rows, [0.5, 0.9], 1) == rows


def test_row_with_a_share_of_one_keeps_all_however_many_it_holds():
    full, short = [9, 5, 3, 1, 2**-100], [3, 1, 0, 0, 0]
    kept = filtered(keep_top_p_among, [full, short, full], [1.0, 0.5, 1], 2)
    assert kept == [full, [3, 0, 0, 0, 0], full]


@pytest.mark.parametrize("count", [0, 2])
def test_nothing_is_cut_when_every_share_is_one(count):
    assert filtered(keep_top_p_among, [ROW] * 3, [1, 1.0, 1], count) == [ROW] * 3


def test_share_of_one_keeps_even_a_tail_too_small_to_change_the_sum():
    row = [3, 1, 2**-60, 2**-100, 0]
    assert filtered(keep_top_p_among, [row] * 2, [1.0, 0.5], 5) == [row, [3, 0, 0, 0, 0]]


def test_flat_row_keeps_hundreds_of_tokens():
    row = list(range(1000, 0, -1))  # the best 500 have 74.98% of the sum
    assert filtered(keep_top_p_among, [row], [0.75], 1000) == [row[:501] + [0] * 499]


def test_vocabulary_is_not_sorted():
    probs = torch.zeros(3, 1000)
    probs[:, 500:506] = torch.tensor(ROW)
    with NoLongSort(333):
        keep_top_p_among(probs, [0.4, 0.7, 0.9], 4)
    assert probs.count_nonzero(dim=-1).tolist() == [1, 2, 3]
