"""`find_prefix`: the cached blocks that a request begins with."""

import pytest

from ...stepllm.scheduling.block_pool import BlockPool
from ...stepllm.scheduling.prefix_cache import block_hashes, find_prefix
from ..helpers import make_request, random_ids
from .pools import pool_state

TABLE = [6, 0, 7, 2, 4]


def pool_with(token_ids, block_size, missing=()):
    """A full pool, in which these tokens lie in the blocks of TABLE, less the missing ones."""
    pool = BlockPool(8)
    for _ in range(8):
        pool.take()
    for block, name in zip(TABLE, block_hashes(make_request(token_ids), block_size), strict=True):
        if block not in missing:
            pool.name(block, name)
    return pool


@pytest.mark.parametrize(
    ("block_size", "length", "hits"),
    [(4, 1, 0), (4, 4, 0), (4, 5, 1), (4, 12, 2), (4, 13, 3), (4, 15, 3), (4, 20, 4), (4, 33, 5)]
    + [(1, 1, 0), (1, 2, 1), (1, 5, 4), (7, 28, 3), (7, 29, 4)],
)
def test_every_cached_block_is_found_but_the_one_with_the_last_token(block_size, length, hits):
    text = random_ids(40)
    pool = pool_with(text[: 5 * block_size], block_size)
    assert find_prefix(make_request(text[:length]), pool, block_size) == TABLE[:hits]


@pytest.mark.parametrize(("missing", "hits"), [([6], 0), ([7], 2), ([0, 2], 1), (TABLE, 0)])
@pytest.mark.parametrize("length", [20, 21])
def test_blocks_after_an_evicted_one_are_of_no_use(missing, hits, length):
    text = random_ids(21)
    pool = pool_with(text[:20], 4, missing)
    assert find_prefix(make_request(text[:length]), pool, 4) == TABLE[:hits]


@pytest.mark.parametrize(("position", "hits"), [(0, 0), (7, 1), (8, 2), (19, 4), (20, 5)])
def test_hits_end_where_the_request_parts_from_the_cached_text(position, hits):
    text = random_ids(21)
    pool = pool_with(text[:20], 4)
    text[position] ^= 1
    assert find_prefix(make_request(text), pool, 4) == TABLE[:hits]


def test_request_that_was_preempted_finds_the_blocks_of_its_answer_too():
    text = random_ids(20)
    request = make_request(text[:4], output=text[4:17])
    assert find_prefix(request, pool_with(text, 4), 4) == TABLE[:4]


def test_free_blocks_are_found_too_and_the_pool_stays_as_it_was():
    text = random_ids(21)
    pool = pool_with(text[:20], 4)
    for block in 0, 4, 1, 6:
        pool.release(block)
    before = pool_state(pool)
    assert find_prefix(make_request(text), pool, 4) == TABLE
    assert pool_state(pool) == before
