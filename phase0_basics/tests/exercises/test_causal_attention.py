"""`attention_weights`."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from ...stepllm.model.attention import attention_weights
from .seeded import random_tensor


def weights_for(scores):
    """With one head of one dimension and every query 1, the keys are the scores."""
    k = torch.tensor(scores).view(-1, 1, 1)
    return attention_weights(torch.ones_like(k), k)[0]


def test_rows_are_queries_and_columns_are_keys():
    expected = torch.tensor([[8, 0, 0], [2, 6, 0], [1, 3, 4]]) / 8
    assert_close(weights_for([0.0, math.log(3), math.log(4)]), expected)


@pytest.mark.parametrize("leading", [(), (1,), (3,), (2, 3)])
@pytest.mark.parametrize(("tokens", "heads", "head_dim"), [(1, 3, 4), (5, 3, 16), (4, 4, 4)])
def test_leading_dimensions_are_optional_and_are_kept(leading, tokens, heads, head_dim):
    q, k = random_tensor(2, *leading, tokens, heads, head_dim)
    one_hot = torch.eye(tokens).expand(*leading, heads, -1, -1)  # as values, they show the weights
    expected = scaled_dot_product_attention(
        q.swapaxes(-3, -2), k.swapaxes(-3, -2), one_hot, is_causal=True
    )
    assert_close(attention_weights(q, k), expected, atol=1e-4, rtol=0)


def test_later_tokens_get_no_weight_however_well_they_score():
    assert_close(weights_for([-1e6, -1e3, 0.0, 1e3, 1e6]), torch.eye(5))


@pytest.mark.parametrize("score", [-1e6, 0.0, 1e6])
def test_equal_scores_of_any_size_share_the_weight(score):
    expected = torch.tensor([[6, 0, 0], [3, 3, 0], [2, 2, 2]]) / 6
    assert_close(weights_for([score] * 3), expected)
