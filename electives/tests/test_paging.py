"""One pool of equal blocks, and a table for each request that says which are its own."""

import pytest

from ..stepllm.model.batch import slots_of
from ..stepllm.scheduling.block_pool import BlockPool
from ..stepllm.scheduling.plan import Chunk
from .books import manager
from .helpers import (
    answers,
    assert_greedy,
    assert_no_memory_held,
    batch_of,
    exactly,
    make_llm,
    make_request,
    random_ids,
)
from .workloads import mixed


def test_position_becomes_a_slot_through_the_block_table():
    request = make_request([1] * 10)
    request.blocks = [7, 0, 3]
    assert slots_of(Chunk(request, 2, [1] * 7), 4) == [30, 31, 0, 1, 2, 3, 12]
    assert slots_of(Chunk(request, 9, [1]), 5) == [4]


def test_batch_says_where_to_write_and_what_to_read():
    batch = batch_of([[1] * 6, [1] * 3], starts=[3, 2])  # with the tables [0, 2] and [1]
    assert batch.slots.tolist() == [3, 8, 9, 6]
    assert batch.seq_lens.tolist() == [6, 3]
    assert (batch.block_tables[0].tolist(), batch.block_tables[1, 0]) == ([0, 2], 1)


def test_pool_hands_out_each_block_once_until_it_is_released():
    pool = BlockPool(3)
    assert sorted(pool.take() for _ in range(3)) == [0, 1, 2]
    assert (len(pool.free), pool.ref_counts) == (0, {0: 1, 1: 1, 2: 1})
    pool.release(1)
    assert (list(pool.free), set(pool.ref_counts)) == ([1], {0, 2})
    assert pool.take() == 1


def test_table_grows_only_when_its_last_block_is_full():
    kv, request, tables = manager(3), make_request([1]), []
    for num_tokens in 1, 4, 5, 8, 12, 12:
        assert kv.grow(request, num_tokens)
        tables.append(list(request.blocks))
    assert tables == [request.blocks[:count] for count in (1, 1, 2, 2, 3, 3)]
    assert sorted(request.blocks) == [0, 1, 2]


def test_growth_that_does_not_fit_changes_nothing():
    kv, request = manager(3), make_request([1])
    assert kv.grow(request, 4)
    assert not kv.grow(request, 13)
    assert (len(request.blocks), kv.reserved_tokens) == (1, 4)
    kv.free(request)
    assert (request.blocks, kv.reserved_tokens) == ([], 0)


@pytest.mark.parametrize("block_size", [1, 3, 16])
def test_answers_are_right_when_blocks_are_scattered_and_reused(block_size):
    llm = make_llm(block_size=block_size, max_kv_tokens=96, max_num_seqs=3)
    prompts = [random_ids(length, seed=length) for length in (15, 2, 17, 16, 5)]
    for result in llm.generate(prompts, [exactly(n) for n in (9, 3, 12, 6, 8)], use_tqdm=False):
        assert_greedy(result)
    assert_no_memory_held(llm)


def test_request_wastes_only_the_end_of_its_last_block():
    llm = make_llm(block_size=4, trace=True)
    answers(llm, [random_ids(7)], exactly(4))
    assert [(s.kv_used, s.kv_reserved) for s in llm.trace] == [(7, 8), (8, 8), (9, 12), (10, 12)]


def test_mixed_workload_uses_at_least_nine_tenths_of_what_it_reserves():
    llm, (prompts, lengths) = make_llm(), mixed()
    answers(llm, prompts, [exactly(length) for length in lengths])
    assert 0.9 <= llm.stats.kv_utilization < 1


@pytest.mark.parametrize(("name", "value"), [("block_size", 0), ("max_kv_tokens", 15)])
def test_pool_without_a_whole_block_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        make_llm(**{name: value})


@pytest.mark.parametrize("option", ["max_kv_tokens", "max_swap_tokens"])
def test_a_pool_larger_than_any_memory_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"no memory.*{option}"):
        make_llm(preemption_mode="swap", **{option: 10**14})
