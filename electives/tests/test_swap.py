"""An evicted request's blocks can wait in a second pool, instead of being computed again."""

import pytest

from .books import computed, manager, new_plan
from .helpers import assert_greedy, assert_no_memory_held, exactly, make_llm, random_ids
from .scripted import drain, scripted_llm

NEEDED = 4 * (10 + 14 - 1)  # the tokens that `under_pressure` must compute at least once


def under_pressure(make=make_llm, **options):
    llm = make(block_size=4, max_kv_tokens=48, enable_prefix_caching=False, **options)
    for name in "abcd":
        llm.engine.add_request(name, random_ids(10, seed=name), exactly(14))
    return llm


def finish(llm):
    results = drain(llm)
    for name in "abcd":
        assert_greedy(results[name])
    assert_no_memory_held(llm)
    return llm.stats


def test_swap_out_moves_only_computed_blocks_and_frees_them_all():
    kv, plan = manager(4, preemption_mode="swap", max_swap_tokens=8), new_plan()
    request = computed(kv, random_ids(14))
    request.num_computed_tokens, blocks = 6, list(request.blocks)
    assert kv.swap_out(request, plan)
    assert plan.moves.swap_out == list(zip(blocks[:2], request.swap_blocks, strict=True))
    assert (request.blocks, request.num_computed_tokens, kv.reserved_tokens) == ([], 6, 0)
    assert not kv.swap_pool.free


def test_swap_in_restores_the_blocks_in_order():
    kv, plan = manager(4, preemption_mode="swap"), new_plan()
    request = computed(kv, random_ids(8))
    request.token_ids.append(1)
    assert kv.swap_out(request, new_plan())
    swapped = list(request.swap_blocks)
    assert kv.admit(request, plan)
    assert plan.moves.swap_in == list(zip(swapped, request.blocks[:2], strict=True))
    assert (len(request.blocks), request.swap_blocks, request.num_computed_tokens) == (3, [], 8)


def test_blocks_that_come_back_are_in_the_prefix_cache_again():
    kv = manager(4, preemption_mode="swap")
    request = computed(kv, random_ids(9))
    assert kv.swap_out(request, new_plan())
    kv.free(computed(kv, random_ids(15, seed=1)))  # This overwrites the whole pool.
    assert kv.admit(request, new_plan())
    assert computed(kv, random_ids(9)).blocks[:2] == request.blocks[:2]


def test_swap_out_that_does_not_fit_changes_nothing():
    kv, plan = manager(4, preemption_mode="swap", max_swap_tokens=8), new_plan()
    request = computed(kv, random_ids(9))
    assert not kv.swap_out(request, plan)
    assert (len(request.blocks), request.swap_blocks, plan.moves.swap_out) == (3, [], [])
    assert len(kv.swap_pool.free) == 2


def test_swap_out_leaves_shared_blocks_to_their_other_user():
    kv = manager(4, preemption_mode="swap")
    stays, leaves = computed(kv, random_ids(9)), computed(kv, random_ids(9))
    assert kv.swap_out(leaves, new_plan())
    assert len(leaves.swap_blocks) == 3
    assert kv.pool.ref_counts == dict.fromkeys(stays.blocks, 1)


def test_with_enough_swap_space_preemption_recomputes_nothing():
    stats = finish(under_pressure(preemption_mode="swap", max_swap_tokens=256))
    assert stats.swap_outs == stats.preemptions > 0
    assert stats.computed_tokens == NEEDED


@pytest.mark.parametrize(
    ("mode", "room", "swaps"), [("swap", 12, True), ("swap", 0, False), ("recompute", 256, False)]
)
def test_request_that_is_not_swapped_is_recomputed(mode, room, swaps):
    stats = finish(under_pressure(preemption_mode=mode, max_swap_tokens=room))
    assert (stats.swap_outs > 0) == swaps
    assert stats.preemptions > stats.swap_outs
    assert stats.computed_tokens > NEEDED


def test_abort_frees_a_swapped_request():
    llm = under_pressure(scripted_llm, preemption_mode="swap")
    while not llm.stats.swap_outs:
        llm.engine.step()
    victim = llm.trace[-1].swapped_out[0]
    llm.engine.abort_request(victim)
    assert set(drain(llm)) == set("abcd") - {victim}
    assert_no_memory_held(llm)


def test_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'recompute', 'swap', got 'disk'"):
        make_llm(preemption_mode="disk")
