"""Set up the block books by hand, so that one exercise's tests do not need the others."""

from copy import deepcopy

from ..helpers import make_request


def holding(kv, num_blocks, computed=0):
    """A request with that many blocks of its own, and tokens to fill them."""
    request = make_request([1] * (num_blocks * kv.block_size))
    request.blocks = [kv.pool.take() for _ in range(num_blocks)]
    request.num_computed_tokens = computed
    return request


def sharing(kv, other):
    """A request whose table points at all of the other's blocks."""
    request = make_request(other.token_ids)
    request.blocks, request.num_computed_tokens = list(other.blocks), other.num_computed_tokens
    for block in request.blocks:
        kv.pool.share(block)
    return request


def pool_state(pool):
    """Its users, its names, and the order of its free blocks."""
    return deepcopy(vars(pool))


def state(kv, request):
    """All that must stay the same when a method changes nothing."""
    tables = list(request.blocks), list(request.swap_blocks)
    return pool_state(kv.pool), pool_state(kv.swap_pool), tables, request.num_computed_tokens
