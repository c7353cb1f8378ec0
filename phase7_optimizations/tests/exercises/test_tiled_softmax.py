"""After every tile, a query holds its best score, and both sums as measured from that score."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.kernels.tiled_attention import Running, online_softmax
from ..helpers import random_tensor


def check(scores, tile, kv_heads=6):
    """The scores are [requests, 6 heads, queries, keys]."""
    v = random_tensor(len(scores), kv_heads, scores.shape[-1], 5, seed=1)
    column = torch.zeros(*scores.shape[:-1], 1)
    so_far = Running(column - torch.inf, column, torch.zeros(*scores.shape[:-1], 5))
    for keys in torch.arange(scores.shape[-1]).split(tile):
        so_far = online_softmax(so_far, scores[..., keys], v[:, :, keys])
        seen = scores[..., : keys[-1] + 1]
        best = seen.amax(dim=-1, keepdim=True)
        weights, values = (seen - best).exp(), v.repeat_interleave(6 // kv_heads, dim=1)
        assert_close(so_far.best, best)
        assert_close(so_far.total, weights.sum(dim=-1, keepdim=True))
        assert_close(so_far.mixed, weights @ values[:, :, : keys[-1] + 1])


@pytest.mark.parametrize("tile", [1, 4, 11])
@pytest.mark.parametrize("kv_heads", [6, 2])
def test_each_tile_leaves_the_sums_of_all_keys_so_far(tile, kv_heads):
    check(random_tensor(2, 6, 3, 11), tile, kv_heads)


@pytest.mark.parametrize("slope", [200, -200], ids=["rising", "falling"])
@pytest.mark.parametrize("offset", [1000, -1000])
def test_scores_far_from_zero_and_from_each_other_do_not_overflow(slope, offset):
    check(random_tensor(1, 6, 3, 8) + slope * torch.arange(8) + offset, tile=2)


def test_masked_keys_get_no_weight_even_if_they_fill_a_tile():
    future = torch.arange(8) > torch.arange(8)[:, None]
    check(random_tensor(1, 6, 8, 8).masked_fill(future, -torch.inf), tile=3)
