"""Linear scaling slows every hand. Llama 3's goes by how often a hand went round in training."""

import math

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.model.rope import stretch
from ..helpers import SEED


def kept(turns, factor, low, high, positions):
    """The share of its speed that each hand keeps, given its turns over that many positions."""
    speeds = torch.tensor(turns) * math.tau / positions
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": low}
    scaling |= {"high_freq_factor": high, "original_max_position_embeddings": positions}
    return (stretch(speeds.clone(), scaling) / speeds).tolist()


@pytest.fixture(params=[64, 8192 + SEED % 1000])
def positions(request):
    return request.param


@pytest.mark.parametrize(("factor", "share"), [(4.0, 0.25), (2.5, 0.4), (1.0, 1), (0.5, 2)])
def test_linear_scaling_treats_fast_and_slow_hands_alike(factor, share):
    speeds = torch.tensor([1, 0.3, 1e-3, 1e-7])
    result = stretch(speeds.clone(), {"rope_type": "linear", "factor": factor})
    assert_close(result, speeds * share, atol=0, rtol=1e-5)


def test_hands_with_few_turns_are_slowed_by_the_whole_factor(positions):
    shares = kept([1e-5, 0.5, 1.99, 2], factor=5.0, low=2.0, high=10.0, positions=positions)
    assert shares == pytest.approx([0.2] * 4, rel=1e-4)


def test_hands_with_many_turns_are_unchanged(positions):
    shares = kept([10, 10.01, 15, 1000], factor=5.0, low=2.0, high=10.0, positions=positions)
    assert shares == pytest.approx([1] * 4, rel=1e-4)


def test_hands_between_keep_a_share_that_rises_evenly_with_their_turns(positions):
    shares = kept([2.5, 3, 4, 6, 9.5], factor=5.0, low=2.0, high=10.0, positions=positions)
    assert shares == pytest.approx([0.25, 0.3, 0.4, 0.6, 0.95], rel=1e-4)


def test_each_hand_goes_by_its_own_turns_wherever_it_stands(positions):
    shares = kept([1.0, 30, 0.1, 1.25, 0.75], factor=2.0, low=0.5, high=1.5, positions=positions)
    assert shares == pytest.approx([0.75, 1, 0.5, 0.875, 0.625], rel=1e-4)
