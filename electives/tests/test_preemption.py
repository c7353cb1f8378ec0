"""When the cache runs out, the newest request gives way, and is computed again later."""

from itertools import pairwise

import pytest

from ..stepllm import SamplingParams
from .helpers import (
    SEED,
    TOKEN_BY_TOKEN,
    answers,
    assert_greedy,
    assert_no_memory_held,
    exactly,
    make_llm,
    random_ids,
)
from .scripted import drain, scripted_llm


def crowded(make=scripted_llm, **options):
    """Three prompts of 4 tokens in a cache of 16: the third step finds no room."""
    llm = make(max_kv_tokens=16, **TOKEN_BY_TOKEN, **options)
    for name in "abc":
        llm.engine.add_request(name, random_ids(4, seed=name), exactly(8))
    return llm


def test_newest_request_is_evicted_and_evicted_ones_return_oldest_first():
    llm = crowded()
    drain(llm)
    events = [(i, step.preempted) for i, step in enumerate(llm.trace) if step.preempted]
    assert events[:2] == [(2, ["c"]), (5, ["b"])]
    assert llm.trace[8].computed == {"b": 4 + 5, "c": 4 + 2}  # their prompts, and what they kept
    assert llm.stats.preemptions == sum(len(names) for _, names in events)
    assert llm.stats.peak_kv_tokens == 16
    assert_no_memory_held(llm)


def test_evicted_request_goes_ahead_of_those_that_never_ran():
    llm = crowded(max_num_seqs=3)
    llm.engine.add_request("d", [1], exactly(1))
    drain(llm)
    assert list(next(step for step in llm.trace if "d" in step.computed).computed)[:2] == ["b", "c"]


def test_step_that_preempts_admits_nobody_and_still_makes_progress():
    llm = scripted_llm(max_kv_tokens=48, **TOKEN_BY_TOKEN)
    answers(llm, [random_ids(5, seed=i) for i in range(12)], [exactly(n) for n in range(8, 32, 2)])
    victims = [name for step in llm.trace for name in step.preempted]
    assert len(victims) > len(set(victims)), "some request should be evicted more than once"
    for before, step in pairwise(llm.trace):
        if step.preempted:
            assert step.computed and set(step.computed) <= set(before.computed)


def test_preempted_request_keeps_its_generated_tokens():
    llm = crowded(make_llm)
    results = drain(llm)
    assert llm.stats.preemptions > 0
    assert llm.stats.generated_tokens == 3 * 8
    assert llm.stats.computed_tokens > 3 * (4 + 7)
    for name in "abc":
        assert_greedy(results[name])
    assert_no_memory_held(llm)


def test_preemption_does_not_change_a_seeded_sample():
    prompts = [random_ids(10, seed=i) for i in range(3)]
    params = SamplingParams(temperature=2, seed=SEED, max_tokens=20, ignore_eos=True)
    tight = make_llm(max_kv_tokens=48)
    assert answers(tight, prompts, params) == answers(make_llm(), prompts, params)
    assert tight.stats.preemptions > 0


def test_preempted_request_can_be_aborted():
    llm = crowded()
    for _ in range(3):
        llm.engine.step()
    assert llm.trace[-1].preempted == ["c"]
    llm.engine.abort_request("c")
    assert set(drain(llm)) == {"a", "b"}
    assert_no_memory_held(llm)


def test_prompt_that_leaves_no_room_in_the_whole_cache_is_refused_with_both_numbers():
    with pytest.raises(ValueError, match="40 tokens.*max_kv_tokens is 32"):
        make_llm(max_kv_tokens=32).engine.add_request("a", random_ids(40), exactly(1))


def test_lone_request_that_fills_the_cache_ends_with_length():
    llm = make_llm(max_kv_tokens=32)
    (output,) = llm.generate([random_ids(20)], exactly(100), use_tqdm=False)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (12, "length")
    assert llm.stats.preemptions == 0
