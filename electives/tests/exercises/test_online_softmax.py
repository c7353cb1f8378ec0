import numpy as np
import pytest
import torch

from ...stepllm.kernels.cpu import flash_attention
from ..helpers import random_tensor
from .bounds import checked

online_softmax = checked(flash_attention.online_softmax)
MASKED = -np.inf


def take_in(scores, best, total, mixed):
    """The four arrays after the call. The scratch space starts as NaN."""
    scores, best, total, mixed = (np.array(x, np.float32) for x in (scores, best, total, mixed))
    online_softmax(scores, best, total, np.full_like(best, np.nan), mixed)
    return scores, best, total, mixed


def assert_near(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


def test_a_lanes_sums_shrink_only_as_far_as_its_own_best_rises():
    scores, best, total, mixed = take_in(
        scores=np.log([[4, 1, 2, 5], [2, 4, 6, 50], [1, 2, 3, 10]]),
        best=np.log([2, 8, 6, 5]),
        total=[3, 5, 7, 20],
        mixed=[[10, 20, 30, 40], [-2, -4, -6, -8]],
    )
    assert_near(best, np.log([4, 8, 6, 50]))
    assert_near(scores, [[1, 1 / 8, 1 / 3, 0.1], [0.5, 0.5, 1, 1], [0.25, 0.25, 0.5, 0.2]])
    assert_near(total, [1.5 + 1.75, 5 + 7 / 8, 7 + 11 / 6, 2 + 1.3])
    assert_near(mixed, [[5, 20, 30, 4], [-1, -4, -6, -0.8]])


@pytest.mark.parametrize(("before", "so_far"), [(MASKED, 0), (-900, 3)], ids=["first", "later"])
def test_the_best_score_is_found_in_any_row_of_any_tile(before, so_far):
    tile = np.where(np.eye(4), [500, -300, 0, 90], -700)
    scores, best, total, mixed = take_in(tile, [before] * 4, [so_far] * 4, [[so_far] * 4])
    assert best.tolist() == [500, -300, 0, 90]
    assert_near(scores, np.eye(4))
    assert_near(total, [1, 1, 1, 1])
    assert_near(mixed, [[0, 0, 0, 0]])


def test_masked_scores_weigh_nothing_even_if_they_fill_a_later_tile():
    tile = [[MASKED, MASKED, -5], [MASKED, 2, MASKED]]
    scores, best, total, mixed = take_in(tile, [-7, 2, -5], [3, 4, 5], [[6, 7, 8]])
    assert best.tolist() == [-7, 2, -5]
    assert_near(scores, [[0, 0, 1], [0, 1, 0]])
    assert_near(total, [3, 5, 6])
    assert_near(mixed, [[6, 7, 8]])


@pytest.mark.parametrize("spread", [1, 100])
def test_tiles_of_any_height_add_up_to_the_softmax_over_the_whole(spread):
    scores, values = random_tensor(30, 70) * spread - 200, random_tensor(30, 3, seed=1)
    best, total, mixed = np.full(70, MASKED), np.zeros(70), np.zeros((3, 70))
    for keys in torch.arange(30).split([1, 9, 4, 1, 15]):
        weights, best, total, mixed = take_in(scores[keys].numpy(), best, total, mixed)
        mixed += values[keys].numpy().T @ weights
    assert_near(mixed / total, values.T @ scores.softmax(dim=0))
