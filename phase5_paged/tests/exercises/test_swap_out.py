"""`KVManager.swap_out`: the computed blocks move to the swap pool, or nothing does."""

import pytest

from ..books import manager, new_plan
from .pools import holding, state


def swapping(swap_blocks):
    return manager(12, preemption_mode="swap", max_swap_tokens=4 * swap_blocks)


@pytest.mark.parametrize(("computed", "count"), [(1, 1), (4, 1), (5, 2), (12, 3), (13, 4), (16, 4)])
def test_blocks_with_a_computed_token_move_in_table_order_and_may_fill_the_pool(computed, count):
    kv, plan = swapping(count), new_plan()
    request = holding(kv, 4, computed)
    request.blocks = [2, 0, 3, 1]
    assert kv.swap_out(request, plan)
    assert plan.moves.swap_out == [(2, 0), (0, 1), (3, 2), (1, 3)][:count]
    assert request.swap_blocks == [0, 1, 2, 3][:count]
    assert (request.blocks, request.num_computed_tokens) == ([], computed)
    assert (len(kv.pool.free), len(kv.swap_pool.free)) == (12, 0)


def test_victims_of_one_step_add_to_the_same_plan():
    kv, plan = swapping(8), new_plan()
    victims = [holding(kv, 3, computed=7), holding(kv, 1, computed=4), holding(kv, 3, computed=9)]
    for request in victims:
        assert kv.swap_out(request, plan)
    assert plan.moves.swap_out == [(0, 0), (1, 1), (3, 2), (4, 3), (5, 4), (6, 5)]
    assert [request.swap_blocks for request in victims] == [[0, 1], [2], [3, 4, 5]]
    assert kv.swap_pool.ref_counts == dict.fromkeys(range(6), 1)
    assert plan.moves.swap_in == plan.moves.copy == []


@pytest.mark.parametrize(
    ("swap_blocks", "taken", "computed"),
    [(4, 0, 0), (0, 0, 1), (2, 0, 9), (4, 2, 9), (4, 4, 1)],
    ids=["nothing computed", "no pool", "pool too small", "pool partly taken", "pool full"],
)
def test_request_that_is_not_swapped_keeps_all_it_has(swap_blocks, taken, computed):
    kv, plan = swapping(swap_blocks), new_plan()
    request = holding(kv, 3, computed)
    for _ in range(taken):
        kv.swap_pool.take()
    before = state(kv, request)
    assert not kv.swap_out(request, plan)
    assert (state(kv, request), plan) == (before, new_plan())
