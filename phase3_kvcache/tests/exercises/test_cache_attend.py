"""`KVCache.attend`: write the new keys and values, then read all there are."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ...stepllm import TINY
from ...stepllm.model.attention import attention
from ...stepllm.model.batch import Batch
from ...stepllm.model.kv_cache import KVCache
from ...stepllm.model.model_config import read_config
from ..helpers import random_tensor

each_batch = pytest.mark.parametrize(  # where each row starts, and how many tokens all rows have
    ("starts", "width"), [([0], 1), ([0, 0], 10), ([3, 9, 0], 1), ([5, 0, 7, 2], 3), ([1, 4, 2], 3)]
)


def step(starts, width):
    """A cache with 3 layers and rows of 10, full of old numbers, and a step's q, k, v and batch."""
    config = replace(read_config(TINY), num_layers=3, num_heads=2, head_dim=4)
    cache = KVCache(config, len(starts), 10)
    cache.keys.copy_(random_tensor(*cache.keys.shape, seed=1))
    cache.values.copy_(random_tensor(*cache.values.shape, seed=2))
    positions = torch.tensor([list(range(start, start + width)) for start in starts])
    batch = Batch(torch.ones_like(positions), positions, torch.full((len(starts),), width - 1))
    return cache, *random_tensor(3, len(starts), width, 2, 4), batch


@each_batch
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_new_keys_and_values_land_at_their_positions_and_nowhere_else(layer, starts, width):
    cache, q, k, v, batch = step(starts, width)
    old_keys, old_values = cache.keys.clone(), cache.values.clone()
    cache.attend(layer, q, k, v, batch)
    for stored, old, new in (cache.keys, old_keys, k), (cache.values, old_values, v):
        changed = (stored != old).flatten(3).any(dim=-1)  # [layers, requests, max_length]
        places = [[layer, row, p] for row, ps in enumerate(batch.positions.tolist()) for p in ps]
        assert changed.nonzero().tolist() == places
        assert_close(stored[changed], new.flatten(0, 1))


@each_batch
def test_each_row_attends_to_its_own_past_and_to_nothing_beyond(starts, width):
    cache, q, k, v, batch = step(starts, width)
    old_keys, old_values = cache.keys[1].clone(), cache.values[1].clone()
    result = cache.attend(1, q, k, v, batch)
    assert result.shape == q.shape
    for row, start in enumerate(starts):
        keys = torch.cat([old_keys[row, :start], k[row]])
        values = torch.cat([old_values[row, :start], v[row]])
        assert_close(result[row], attention(q[row], keys, values, batch.positions[row]))
