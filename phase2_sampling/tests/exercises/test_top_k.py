"""`keep_top_k`."""

import pytest

from ...stepllm.sampling.filters import keep_top_k
from .rows import filtered, times

ROW = [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5, 6])
def test_lone_row_keeps_its_k_best_with_their_values(k):
    assert filtered(keep_top_k, [ROW], [k]) == [ROW[:k] + [0] * (6 - k)]


def test_each_row_has_its_own_best_and_its_own_size():
    rows = [times(2**40, ROW), ROW[::-1], times(2**-40, ROW)]
    expected = [times(2**40, [6, 5, 0, 0, 0, 0]), [0, 2, 3, 4, 5, 6], [6 * 2**-40, 0, 0, 0, 0, 0]]
    assert filtered(keep_top_k, rows, [2, 5, 1]) == expected


def test_tokens_that_tie_with_the_kth_best_stay():
    rows = [[9, 4, 4, 4, 1], [9, 9, 9, 4, 1], [9, 9, 4, 2, 1], [3, 3, 3, 3, 3]]
    expected = [[9, 4, 4, 4, 0], [9, 9, 9, 0, 0], [9, 9, 4, 0, 0], [3, 3, 3, 3, 3]]
    assert filtered(keep_top_k, rows, [2, 1, 3, 1]) == expected


def test_row_with_fewer_than_k_tokens_left_keeps_them():
    assert filtered(keep_top_k, [[0, 2, 0, 1, 0]], [4]) == [[0, 2, 0, 1, 0]]


def test_rows_that_keep_all_leave_the_others_their_cut():
    rows = [[4, 2, 2**-100]] * 7  # more rows than tokens
    kept = filtered(keep_top_k, rows, [0, 2, -1, -7, 3, 4, 1])
    assert kept == [rows[0], [4, 2, 0], *rows[2:6], [4, 0, 0]]
