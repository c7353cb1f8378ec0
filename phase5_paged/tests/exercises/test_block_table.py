"""`KVManager.grow`: a table gains the blocks that it lacks, or none."""

import pytest

from ...stepllm.engine_config import EngineConfig
from ...stepllm.scheduling.kv_manager import KVManager
from ..books import manager
from ..helpers import make_request
from .pools import holding, state


@pytest.mark.parametrize(
    ("block_size", "num_tokens", "count"), [(1, 5, 5), (3, 0, 0), (3, 9, 3), (3, 10, 4), (16, 1, 1)]
)
def test_empty_table_gets_the_fewest_blocks_that_hold_the_tokens(block_size, num_tokens, count):
    kv, request = KVManager(EngineConfig(block_size=block_size), 8 * block_size), make_request([1])
    assert kv.grow(request, num_tokens) is True
    assert len(request.blocks) == len(kv.pool.ref_counts) == count


def test_new_blocks_come_after_the_old_and_may_be_the_last_free_ones():
    kv = manager(7)
    gone, neighbour, request = holding(kv, 1), holding(kv, 2), holding(kv, 2)
    kv.free(gone)
    assert kv.grow(request, 20) is True
    assert (request.blocks[:2], sorted(request.blocks[2:])) == ([3, 4], [0, 5, 6])
    assert neighbour.blocks == [1, 2]
    assert kv.pool.ref_counts == dict.fromkeys(range(7), 1) and not kv.pool.free


@pytest.mark.parametrize("num_blocks", [3, 5])
@pytest.mark.parametrize("num_tokens", [0, 1, 8, 12])
def test_table_that_is_large_enough_is_left_alone_even_in_a_full_pool(num_blocks, num_tokens):
    kv = manager(num_blocks)
    request = holding(kv, 3, computed=5)
    before = state(kv, request)
    assert kv.grow(request, num_tokens) is True
    assert state(kv, request) == before


@pytest.mark.parametrize("num_tokens", [17, 20, 1000])
def test_refusal_takes_no_block_and_evicts_no_cached_one(num_tokens):
    kv = manager(6)
    request, _, gone = holding(kv, 2, computed=5), holding(kv, 2), holding(kv, 2)
    kv.pool.name(gone.blocks[0], b"cached")
    kv.free(gone)
    before = state(kv, request)
    assert kv.grow(request, num_tokens) is False
    assert state(kv, request) == before


def test_cached_block_that_is_handed_out_can_no_longer_be_found():
    kv, request = manager(1), make_request([1])
    gone = holding(kv, 1)
    kv.pool.name(0, b"cached")
    kv.free(gone)
    assert kv.grow(request, 1) is True
    assert (request.blocks, kv.pool.find(b"cached")) == ([0], None)
