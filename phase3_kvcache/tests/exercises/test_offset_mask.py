"""`attention_weights`: a query sees the keys up to its own position."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from ...stepllm.model.attention import attention_weights
from ..helpers import random_tensor


def test_equal_keys_share_the_weight_up_to_each_querys_position():
    q, k = random_tensor(3, 1, 2), torch.zeros(5, 1, 2)
    expected = [[1 / 4, 1 / 4, 1 / 4, 1 / 4, 0], [1, 0, 0, 0, 0], [1 / 2, 1 / 2, 0, 0, 0]]
    assert_close(attention_weights(q, k, torch.tensor([3, 0, 1])), torch.tensor([expected]))


@pytest.mark.parametrize("positions", [[0], [6], [2, 3], [3, 4, 5, 6]])
def test_each_row_is_pytorchs_attention_over_the_keys_so_far(positions):
    q, k = random_tensor(len(positions), 3, 16), random_tensor(7, 3, 16, seed=1)
    weights = attention_weights(q, k, torch.tensor(positions))
    assert weights.shape == (3, len(positions), 7)
    for row, position in enumerate(positions):
        seen = k[: position + 1].transpose(0, 1)
        one_hot = torch.eye(7)[: position + 1].expand(3, -1, -1)  # so the result is the weights
        expected = scaled_dot_product_attention(q[row, :, None], seen, one_hot)
        assert_close(weights[:, row], expected[:, 0])


@pytest.mark.parametrize("leading", [(6,), (2, 3), (6, 1, 1)])
def test_each_request_of_a_batch_has_its_own_positions(leading):
    q, k = random_tensor(6, 2, 3, 8), random_tensor(6, 9, 3, 8, seed=1)
    positions = torch.tensor([[4, 5], [0, 1], [7, 8], [2, 3], [4, 5], [1, 2]])
    alone = torch.stack([attention_weights(*row) for row in zip(q, k, positions, strict=True)])
    together = attention_weights(*(x.unflatten(0, leading) for x in (q, k, positions)))
    assert_close(together, alone.unflatten(0, leading))


def test_later_keys_get_no_weight_however_far_apart_the_scores_are():
    q, k = torch.ones(3, 1, 1), torch.tensor([-1e20, -1e12, 1e3, 1e20]).view(4, 1, 1)
    weights = attention_weights(q, k, torch.tensor([0, 1, 2]))
    assert weights.tolist() == [[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]]


def test_inputs_are_left_as_they_were():
    q, k, positions = random_tensor(2, 3, 4), random_tensor(5, 3, 4, seed=1), torch.tensor([2, 3])
    before = q.clone(), k.clone(), positions.clone()
    attention_weights(q, k, positions)
    assert_close((q, k, positions), before, rtol=0, atol=0)
