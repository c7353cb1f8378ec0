"""A step has a budget of tokens, and a long prompt takes as many steps as it needs."""

import pytest

from ..stepllm import SamplingParams
from .helpers import SEED, answers, assert_greedy, assert_logprobs, exactly, make_llm, random_ids
from .scripted import drain, scripted_llm


def test_chunks_use_up_the_budget_and_only_a_prompts_last_chunk_gives_a_token():
    llm = scripted_llm(max_num_batched_tokens=8)
    llm.engine.add_request("a", random_ids(19), exactly(3))
    llm.engine.add_request("b", random_ids(14, seed=1), exactly(1))
    drain(llm)
    assert [(step.computed, set(step.generated)) for step in llm.trace] == [
        ({"a": 8}, set()),
        ({"a": 8}, set()),
        ({"a": 3, "b": 5}, {"a"}),
        ({"a": 1, "b": 7}, {"a"}),
        ({"a": 1, "b": 2}, {"a", "b"}),
    ]


@pytest.mark.parametrize("budget", [1, 2, 5, 16, 17, 36, 37])
def test_logits_are_the_same_for_every_chunk_size(budget):
    llm = make_llm(max_num_batched_tokens=budget, max_kv_tokens=64)
    (result,) = llm.generate([random_ids(37)], exactly(3, logprobs=50), use_tqdm=False)
    assert_logprobs(result)
    assert llm.stats.computed_tokens == 37 + 2


def test_running_requests_get_a_token_in_every_step_of_a_long_prefill():
    llm, running = make_llm(max_num_batched_tokens=64, trace=True), {"a", "b", "c", "d"}
    for name in sorted(running):
        llm.engine.add_request(name, random_ids(5, seed=name), exactly(12))
    llm.engine.step()
    llm.engine.add_request("long", random_ids(512), exactly(1))
    results = drain(llm)
    prefill = [step for step in llm.trace if "long" in step.computed]
    assert [step.computed["long"] for step in prefill] == [60] * 8 + [32]
    assert all(running <= set(step.generated) for step in prefill)
    for result in results.values():
        assert_greedy(result)


def test_chunking_does_not_change_a_seeded_sample():
    params = SamplingParams(temperature=2, seed=SEED, max_tokens=8)
    whole = answers(make_llm(), [random_ids(20)], params)
    assert answers(make_llm(max_num_batched_tokens=3), [random_ids(20)], params) == whole


def test_budget_of_nothing_is_refused():
    with pytest.raises(ValueError, match="max_num_batched_tokens.*got 0"):
        make_llm(max_num_batched_tokens=0)
