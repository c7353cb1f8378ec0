"""`KVManager._copy_on_write`: nobody writes into a block that another request reads."""

import pytest

from ..books import manager, new_plan
from .pools import holding, sharing, state


@pytest.mark.parametrize("users", [2, 3])
@pytest.mark.parametrize(("computed", "index"), [(0, 0), (3, 0), (4, 1), (7, 1), (9, 2), (15, 3)])
def test_only_the_block_of_the_next_token_is_replaced(users, computed, index):
    kv, plan = manager(5), new_plan()
    gone, request = holding(kv, 1), holding(kv, 4, computed)
    others = [sharing(kv, request) for _ in range(users - 1)]
    kv.free(gone)  # Block 0 is now the only free one.
    assert kv._copy_on_write(request, plan) is True
    table = [1, 2, 3, 4]
    assert all(other.blocks == table for other in others)
    shared = table[index]
    assert request.blocks == table[:index] + [0] + table[index + 1 :]
    assert plan.moves.copy == [(shared, 0)]
    assert kv.pool.ref_counts == dict.fromkeys(table, users) | {shared: users - 1, 0: 1}
    assert request.num_computed_tokens == computed


def test_four_samples_add_three_copies_to_the_same_plan():
    kv, plan = manager(8), new_plan()
    first = holding(kv, 1, computed=2)
    samples = [first, sharing(kv, first), sharing(kv, first), sharing(kv, first)]
    for request in samples + samples:
        assert kv._copy_on_write(request, plan) is True
    assert [request.blocks for request in samples] == [[1], [2], [3], [0]]
    assert plan.moves.copy == [(0, 1), (0, 2), (0, 3)]


@pytest.mark.parametrize("num_blocks", [3, 6])
@pytest.mark.parametrize("computed", [4, 6, 12], ids=["own start", "own middle", "past the table"])
def test_next_token_outside_the_shared_blocks_needs_nothing_not_even_room(num_blocks, computed):
    kv, plan = manager(num_blocks), new_plan()
    request = holding(kv, 3, computed)
    kv.pool.share(request.blocks[0])
    kv.pool.share(request.blocks[2])
    before = state(kv, request)
    assert kv._copy_on_write(request, plan) is True
    assert (state(kv, request), plan) == (before, new_plan())


def test_request_without_blocks_needs_nothing():
    kv, plan = manager(2), new_plan()
    request = holding(kv, 1)
    kv.free(request)
    before = state(kv, request)
    assert kv._copy_on_write(request, plan) is True
    assert (state(kv, request), plan) == (before, new_plan())


def test_refusal_leaves_the_counts_as_they_were():
    kv, plan = manager(3), new_plan()
    request = sharing(kv, holding(kv, 3, computed=9))
    before = state(kv, request)
    assert kv._copy_on_write(request, plan) is False
    assert (state(kv, request), plan) == (before, new_plan())
