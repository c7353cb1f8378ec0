import numpy as np
import pytest

from ...stepllm.kernels.cpu import top_p
from ..helpers import SEED
from .bounds import checked

cut = checked(top_p.cut)


def after_cut(row, share):
    probs = np.array(row, np.float32)
    cut(probs, float(share))
    return probs.tolist()


@pytest.mark.parametrize("scale", [1, 2**-4, 2**-100, 2**100])
@pytest.mark.parametrize(
    ("share", "kept"),
    [
        (0, [0, 0, 0, 8, 0, 0]),
        (0.5, [0, 0, 0, 8, 0, 0]),  # reached exactly
        (0.51, [0, 4, 0, 8, 0, 0]),
        (0.75, [0, 4, 0, 8, 0, 0]),
        (0.8, [0, 4, 0, 8, 3, 0]),
        (0.95, [1, 4, 0, 8, 3, 0]),
        (1, [1, 4, 0, 8, 3, 0]),
    ],
)
def test_the_fewest_tokens_that_reach_the_share_stay_whatever_the_sum(share, kept, scale):
    order = np.random.default_rng(SEED).permutation(6)
    row, kept = np.array([[1.0, 4, 0, 8, 3, 0], kept])[:, order] * float(scale)
    assert after_cut(row, share) == kept.tolist()


def test_the_first_and_the_last_token_can_go():
    assert after_cut([1, 14, 1], 0.5) == [0, 14, 0]


def test_ties_with_the_last_token_needed_stay():
    assert after_cut([2, 1, 2, 8, 2, 1], 0.55) == [2, 0, 2, 8, 2, 0]
    assert after_cut([3, 1, 3, 3], 0) == [3, 0, 3, 3]


def test_a_lone_token_stays():
    assert after_cut([0.25], 0) == after_cut([0.25], 0.9) == [0.25]


def test_neighbouring_floats_are_told_apart():
    small = np.float32(np.random.default_rng(SEED).uniform(1e-9, 1e-8))
    for _ in range(4):  # every pattern of the last two bits
        large = np.nextafter(small, np.float32(1))
        assert after_cut([small, large], 0.25) == [0, large]
        small = large
