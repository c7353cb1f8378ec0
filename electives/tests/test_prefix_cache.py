"""Full blocks are named by their whole prefix, so later requests can skip computing them."""

import pytest
import torch

from ..stepllm.scheduling.block_pool import BlockPool
from ..stepllm.scheduling.prefix_cache import block_hashes, find_prefix, hash_block
from .books import computed, manager, new_plan
from .helpers import (
    answers,
    assert_greedy,
    assert_no_memory_held,
    cached_attention,
    exactly,
    make_llm,
    make_request,
    model_of,
    random_ids,
    random_tensor,
)
from .scripted import drain, scripted_llm

A, B, C = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]


def hashes(token_ids):
    return block_hashes(make_request(token_ids), 4)


def test_hash_is_strong_and_depends_on_the_parent_and_on_every_token():
    blocks = [[1, 23], [12, 3], [23, 1], [1, 23 + 256], [1, 23 + 65536]]
    names = [hash_block(bytes([parent]) * 32, block) for parent in (0, 1) for block in blocks]
    assert len(set(names)) == len(names)
    assert all(isinstance(name, bytes) and len(name) >= 16 for name in names)
    assert hash_block(bytes(32), [1, 23]) == names[0]


def test_only_full_blocks_are_named_and_a_name_stands_for_the_whole_prefix():
    assert len(hashes(A + B + [1])) == 2
    assert hashes(A + B)[0] == hashes(A + C)[0]
    assert len({*hashes(A + B + C), *hashes(C + B + C)}) == 6


def test_names_keep_up_with_a_growing_request():
    request = make_request(A + B[:2])
    assert len(block_hashes(request, 4)) == 1
    request.token_ids += B[2:] + C
    assert block_hashes(request, 4) == hashes(A + B + C)


@pytest.mark.parametrize(
    ("prompt", "hits"),
    [(A + B + C + [1], 3), (A + B + C, 2), (A + C + C + [1], 1), (B + C + [1], 0), (A, 0)],
)
def test_lookup_finds_the_longest_prefix_short_of_the_last_token(prompt, hits):
    kv = manager(8)
    blocks = computed(kv, A + B + C).blocks
    assert find_prefix(make_request(prompt), kv.pool, 4) == blocks[:hits]
    assert kv.pool.ref_counts == dict.fromkeys(blocks, 1), "looking must not take anything"


def test_lookup_stops_at_the_first_miss():
    pool, (first, _, third) = BlockPool(2), hashes(A + B + C)
    pool.name(pool.take(), first)
    pool.name(pool.take(), third)
    assert find_prefix(make_request(A + B + C + [1]), pool, 4) == [pool.find(first)]


def test_shared_block_is_free_only_after_its_last_user():
    pool = BlockPool(1)
    pool.share(pool.take())
    pool.release(0)
    assert not pool.free
    pool.release(0)
    assert list(pool.free) == [0]


def test_reviving_a_free_block_keeps_its_name_and_overwriting_drops_it():
    pool = BlockPool(1)
    pool.name(pool.take(), b"name")
    pool.release(0)
    pool.share(pool.find(b"name"))
    assert (pool.find(b"name"), len(pool.free), pool.ref_counts[0]) == (0, 0, 1)
    pool.release(0)
    assert (pool.take(), pool.find(b"name")) == (0, None)


def test_nameless_blocks_are_reused_first_and_then_the_least_recently_used():
    pool = BlockPool(3)
    new, nameless, old = (pool.take() for _ in range(3))
    pool.name(new, b"new")
    pool.name(old, b"old")
    for block in old, new, nameless:
        pool.release(block)
    assert [pool.take() for _ in range(3)] == [nameless, old, new]


def test_overwriting_a_duplicate_leaves_the_original_findable():
    pool = BlockPool(2)
    original, duplicate = pool.take(), pool.take()
    pool.name(original, b"name")
    pool.name(duplicate, b"name")
    pool.release(duplicate)
    assert (pool.take(), pool.find(b"name")) == (duplicate, original)


def test_end_of_a_prefix_is_evicted_before_its_start():
    kv = manager(3)
    kv.free(computed(kv, A + B + C))
    computed(kv, [1])
    assert len(find_prefix(make_request(A + B + C + [1]), kv.pool, 4)) == 2


def test_free_block_is_not_counted_both_as_a_hit_and_as_room():
    kv = manager(3)
    kv.free(computed(kv, A + B))
    computed(kv, [1])
    request = make_request(A + B + [1])
    assert not kv.admit(request, new_plan())
    assert (request.blocks, request.num_computed_tokens, kv.reserved_tokens) == ([], 0, 4)


@pytest.mark.parametrize(("enabled", "cached"), [(True, 1392), (False, 0)])
def test_requests_that_arrive_together_compute_their_prefix_once(enabled, cached):
    llm = make_llm(enable_prefix_caching=enabled, max_kv_tokens=2048)
    prompts = [random_ids(48) + [i] * 16 for i in range(30)]
    results = llm.generate(prompts, exactly(2), use_tqdm=False)
    assert llm.stats.cached_tokens == sum(r.num_cached_tokens for r in results) == cached
    assert llm.stats.computed_tokens == 30 * (64 + 1) - cached
    for result in results[::7]:
        assert_greedy(result)
    assert_no_memory_held(llm)


def test_wholly_cached_prompt_computes_its_last_token_in_a_block_of_its_own():
    llm = make_llm(block_size=4, max_kv_tokens=64, trace=True)
    for name in "ab":
        llm.engine.add_request(name, A + B, exactly(3))
        llm.engine.step()
    step = llm.trace[1]
    assert step.computed["b"] == 4
    assert set(step.block_tables["a"]) & set(step.block_tables["b"]) == {step.block_tables["a"][0]}
    for result in drain(llm).values():
        assert_greedy(result)


def test_next_turn_finds_the_previous_answer():
    llm, prompt = make_llm(block_size=4, max_kv_tokens=64), random_ids(6)
    (answer,) = answers(llm, [prompt], exactly(7))
    (result,) = llm.generate([prompt + answer + [1]], exactly(3), use_tqdm=False)
    assert result.num_cached_tokens == 12
    assert_greedy(result)


def test_blocks_of_an_aborted_request_are_hits_only_if_they_were_written():
    llm = make_llm(block_size=4, max_kv_tokens=64, max_num_batched_tokens=10)
    llm.engine.add_request("aborted", random_ids(30), exactly(1))
    llm.engine.step()
    llm.engine.abort_request("aborted")
    (result,) = llm.generate([random_ids(30)], exactly(3), use_tqdm=False)
    assert result.num_cached_tokens == 8
    assert_greedy(result)


def test_request_preempted_in_its_prefill_resumes_after_its_own_written_blocks():
    llm = scripted_llm(block_size=4, max_kv_tokens=32, max_num_batched_tokens=6)
    llm.engine.add_request("a", A[:3], exactly(4))
    llm.engine.add_request("b", random_ids(27), exactly(1))
    drain(llm)
    assert llm.trace[2].preempted == ["b"]
    work = [step.computed["b"] for step in llm.trace if "b" in step.computed]
    assert work == [3, 5, 6, 6, 6, 1]  # 8 tokens before, and only the other 19 after
    assert llm.stats.cached_tokens == 8


def test_victim_that_would_fit_again_thanks_to_hits_still_waits_for_the_next_step():
    llm = scripted_llm(block_size=4, max_kv_tokens=16)
    for name in "ab":
        llm.engine.add_request(name, A + B, exactly(3))
    drain(llm)
    assert (llm.trace[1].preempted, llm.trace[1].computed) == (["b"], {"a": 1})
    assert llm.trace[2].computed == {"a": 1, "b": 1}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_overflow_reaches_no_token_before_it(part, bad):
    qkv = random_tensor(3, 9, 4, 32)
    (expected,) = cached_attention(1)(0, [qkv], [0])
    qkv[part, 6, :, 5] = bad
    (result,) = cached_attention(1)(0, [qkv], [0])
    assert torch.equal(result[:6], expected[:6])
    assert part == 1 or result[6:].isnan().all(), "it must not be hidden from those after it"


@pytest.mark.parametrize(
    ("steps", "abort"), [(0, False), (1, True), (2, False)], ids=["together", "aborted", "later"]
)
def test_request_that_overflows_leaves_its_prefix_fit_for_others(steps, abort):
    llm = make_llm(block_size=4, max_kv_tokens=64, max_num_batched_tokens=16)
    model_of(llm).embed_tokens.register_forward_hook(
        lambda _, inputs, x: x.masked_fill(inputs[0][:, None] == 0, torch.inf)  # at token 0
    )
    llm.engine.add_request("bad", A + B + [0] + C * (3 if steps else 1), exactly(1))
    for _ in range(steps):
        llm.engine.step()
    if abort:
        llm.engine.abort_request("bad")
    llm.engine.add_request("good", A + B + [1], exactly(3))
    result = drain(llm)["good"]
    assert result.num_cached_tokens == 8 and result.outputs[0].finish_reason == "length"
    assert_greedy(result)
