"""`rotate`."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.model.rope import rotate
from .seeded import random_tensor


def by(angles):
    return angles.cos(), angles.sin()


def test_each_token_and_each_pair_turns_anticlockwise_by_its_own_angle():
    x = torch.tensor([1.0, 2, 3, 10, 20, 30]).repeat(3, 1, 1)  # the points (1, 10), (2, 20), ...
    quarter_turns = torch.tensor([[[0, 0, 0]], [[1, 1, 1]], [[2, 0, 3]]])
    expected = [[[1.0, 2, 3, 10, 20, 30]], [[-10, -20, -30, 1, 2, 3]], [[-1, 2, 30, -10, 20, -3]]]
    turned = rotate(x, by(quarter_turns * torch.pi / 2))
    assert_close(turned, torch.tensor(expected), atol=1e-4, rtol=0)


def test_head_of_two_elements_is_one_point():
    rotation = torch.tensor([[[0.6]]]), torch.tensor([[[0.8]]])
    assert_close(rotate(torch.tensor([[[5.0, 10.0]]]), rotation), torch.tensor([[[-5.0, 10.0]]]))


def test_all_heads_of_a_token_turn_alike():
    x, rotation = random_tensor(3, 3, 8), by(random_tensor(3, 1, 4, seed=1))
    alone = [rotate(head.clone(), rotation) for head in x.split(1, dim=1)]
    assert_close(rotate(x, rotation), torch.cat(alone, dim=1))


@pytest.mark.parametrize("leading", [(1,), (3,), (2, 3)])
def test_each_sequence_of_a_batch_turns_as_it_would_alone(leading):
    x, angles = random_tensor(*leading, 5, 2, 8), random_tensor(*leading, 5, 1, 4, seed=1)
    sequences = zip(x.view(-1, 5, 2, 8), angles.view(-1, 5, 1, 4), strict=True)
    alone = [rotate(sequence.clone(), by(own)) for sequence, own in sequences]
    assert_close(rotate(x, by(angles)), torch.stack(alone).view(x.shape))
