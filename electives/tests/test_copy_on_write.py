"""The n samples of a prompt share its blocks, until one of them writes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..stepllm import SamplingParams
from .books import computed, manager, new_plan
from .helpers import (
    SEED,
    assert_greedy,
    assert_logprobs,
    assert_no_memory_held,
    exactly,
    interrupt,
    make_llm,
    make_request,
    random_ids,
    seeded,
    whole_story,
)
from .scripted import drain, scripted_llm


def forked(kv, prompt_length):
    """Two samples of one prompt. Each has drawn its first token, and is about to compute it."""
    parent, child = computed(kv, [1] * prompt_length), make_request([1] * prompt_length)
    kv.fork(parent, child)
    parent.token_ids.append(2)
    child.token_ids.append(3)
    return parent, child


def samples(llm, n):
    params = SamplingParams(n=n, temperature=3, seed=SEED, max_tokens=10, ignore_eos=True)
    (result,) = llm.generate([random_ids(10)], params, use_tqdm=False)
    assert [output.index for output in result.outputs] == list(range(n))
    return [tuple(output.token_ids) for output in result.outputs]


def test_first_writer_copies_the_shared_block_and_the_last_keeps_it():
    kv, plan = manager(4), new_plan()
    parent, child = forked(kv, 6)
    full, partial = parent.blocks
    assert kv.allocate(parent, plan) and kv.allocate(child, plan)
    copy = parent.blocks[1]
    assert (parent.blocks, child.blocks) == ([full, copy], [full, partial])
    assert plan.moves.copy == [(partial, copy)]
    assert kv.pool.ref_counts == {full: 2, partial: 1, copy: 1}


def test_full_blocks_are_never_copied():
    kv, plan = manager(4), new_plan()
    parent, child = forked(kv, 8)
    assert kv.allocate(parent, plan) and kv.allocate(child, plan)
    assert parent.blocks[:2] == child.blocks[:2] and parent.blocks[2] != child.blocks[2]
    assert plan.moves.copy == []


def test_copy_without_a_free_block_changes_nothing():
    kv, plan = manager(2), new_plan()
    parent, child = forked(kv, 6)
    assert not kv.allocate(parent, plan)
    assert (parent.blocks, plan.moves.copy) == (child.blocks, [])
    kv.free(child)
    assert kv.allocate(parent, plan)


def test_samples_compute_and_store_their_prompt_once_and_each_reads_its_own_tokens():
    llm = make_llm(block_size=4, max_kv_tokens=128, enable_prefix_caching=False)
    params = SamplingParams(
        n=4, temperature=3, seed=SEED, max_tokens=3, ignore_eos=True, logprobs=3
    )
    assert_logprobs(llm.generate([random_ids(22)], params, use_tqdm=False)[0])
    assert llm.stats.computed_tokens == 22 + 4 * 2
    assert llm.stats.peak_kv_tokens == 20 + 4 * 4
    assert_no_memory_held(llm)


def test_slots_are_kept_for_samples_that_have_not_forked_yet():
    llm = scripted_llm(max_num_seqs=3)
    llm.engine.add_request("a", random_ids(5), exactly(2, n=3))
    llm.engine.add_request("b", random_ids(4), exactly(1))
    drain(llm)
    assert [step.computed for step in llm.trace] == [
        {"a": 5},
        {"a": 1, "a/1": 1, "a/2": 1},
        {"b": 4},
    ]


def test_samples_differ_and_the_first_is_that_of_n_equal_to_one():
    four = samples(make_llm(), 4)
    assert len(set(four)) == 4
    assert four[:1] == samples(make_llm(), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 2},
        {"max_kv_tokens": 20},
        {"max_kv_tokens": 20, "preemption_mode": "swap"},
        {"max_num_batched_tokens": 3},
    ],
)
def test_more_samples_than_fit_at_once_all_finish_unchanged(options):
    llm = make_llm(block_size=4, **options)
    assert samples(llm, 5) == samples(make_llm(), 5)
    assert_no_memory_held(llm)


def test_samples_that_end_with_their_first_token_leave_nothing_behind():
    llm = make_llm()
    (result,) = llm.generate([whole_story()[:-1]], SamplingParams(n=3, top_k=1), use_tqdm=False)
    assert [(output.text, output.finish_reason) for output in result.outputs] == [("", "stop")] * 3
    assert_no_memory_held(llm)


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_abort_before_or_after_the_fork_frees_every_sample(steps):
    llm = scripted_llm(block_size=4, max_num_seqs=2, max_num_batched_tokens=6)
    llm.engine.add_request("a", random_ids(10), exactly(8, n=3))
    for _ in range(steps):
        llm.engine.step()
    llm.engine.abort_request("a")
    assert_no_memory_held(llm)


@pytest.mark.parametrize("forward_call", [0, 1])
def test_every_sample_survives_ctrl_c(forward_call):
    llm = make_llm(block_size=4, max_kv_tokens=64)
    interrupt(llm, forward_call)
    llm.engine.add_request("a", random_ids(10), exactly(4, n=3))
    with pytest.raises(KeyboardInterrupt):
        drain(llm)
    result = drain(llm)["a"]
    assert [len(output.token_ids) for output in result.outputs] == [4, 4, 4]
    assert_greedy(result)
    assert_no_memory_held(llm)


def test_no_samples_is_refused():
    with pytest.raises(ValueError, match="n must.*got 0"):
        SamplingParams(n=0)


def test_request_named_like_anothers_sample_is_counted_apart():
    llm = scripted_llm(enable_prefix_caching=False)
    llm.engine.add_request("a", random_ids(3), exactly(5, n=2))
    llm.engine.add_request("a/1", random_ids(3), exactly(5))
    drain(llm)
    assert (llm.stats.computed_tokens, llm.stats.generated_tokens) == (18, 15)


def test_many_samples_do_not_wait_for_a_long_answer_and_hold_up_a_short_one():
    llm = scripted_llm()
    llm.engine.add_request("long", random_ids(4), exactly(600))
    llm.engine.step()
    llm.engine.add_request("many", random_ids(4), exactly(4, n=32))
    llm.engine.add_request("short", random_ids(4), exactly(1))
    for _ in range(5):
        llm.engine.step()
    assert "short" not in llm.engine.requests


@seeded(max_examples=40)
@given(
    st.sampled_from([2, 5, 32]),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 30), st.integers(0, 3)), max_size=5),
)
def test_small_request_waits_beside_an_idle_slot_for_one_step_per_fork_ahead(slots, others):
    """Each of the others is (n, answer length, steps until the next arrives)."""
    llm = scripted_llm(max_num_seqs=slots)
    for name, (n, length, pause) in enumerate(others):
        llm.engine.add_request(str(name), random_ids(6, seed=name), exactly(length, n=n))
        for _ in range(pause):
            llm.engine.step()
    llm.trace.clear()
    llm.engine.add_request("small", [1], exactly(1))
    while "small" in llm.engine.requests:
        llm.engine.step()
    idle_steps = sum(len(step.computed) < slots for step in llm.trace[:-1])
    assert idle_steps <= sum(n > 1 for n, _, _ in others)
