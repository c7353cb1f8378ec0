"""Keys and values are computed once, and reading them back changes nothing."""

import pytest
import torch
from torch.testing import assert_close

from ..stepllm.model.attention import attention
from .helpers import (
    answers,
    assert_greedy,
    assert_logprobs,
    attend,
    cached_attention,
    exactly,
    make_llm,
    model,
    random_ids,
    random_tensor,
)


def test_new_tokens_on_top_of_old_ones_see_all_of_those():
    q, k, v = random_tensor(3, 7, 2, 8)
    assert_close(attention(q[4:], k, v, torch.arange(4, 7)), attend(q, k, v)[4:])


@pytest.mark.parametrize(
    "steps",  # For each step, how many new tokens each request brings.
    [[[5], [1], [1]], [[3], [6], [2]], [[2, 9, 5], [1, 1, 1], [4, 1, 2], [1, 1, 1]]],
)
def test_attending_through_the_cache_equals_attending_to_the_whole_sequence(steps):
    config, count = model().config, len(steps[0])
    qkv = random_tensor(2, count, 3, 16, config.num_heads, config.head_dim)  # for two layers
    attend_to_cache, starts = cached_attention(count), [0] * count
    for step in steps:
        spans = [slice(start, start + new) for start, new in zip(starts, step, strict=True)]
        for layer, requests in enumerate(qkv):
            pairs = list(zip(requests, spans, strict=True))
            results = attend_to_cache(layer, [whole[:, span] for whole, span in pairs], starts)
            assert_close(results, [attend(*whole)[span] for whole, span in pairs])
        starts = [span.stop for span in spans]


def test_each_token_of_a_lone_request_is_computed_once():
    llm = make_llm()
    (result,) = llm.generate([random_ids(20)], exactly(30, logprobs=3), use_tqdm=False)
    assert llm.stats.computed_tokens == 20 + 30 - 1  # Nothing follows the last one.
    assert_greedy(result)
    assert_logprobs(result)


def test_prompt_that_fills_max_model_len_is_refused_with_both_numbers():
    with pytest.raises(ValueError, match="40 tokens.*max_model_len is 32"):
        answers(make_llm(max_model_len=32), [random_ids(40)], exactly(1))
    with pytest.raises(ValueError, match="32 tokens.*max_model_len is 32"):
        answers(make_llm(max_model_len=32), [random_ids(32)], exactly(1))


def test_requests_that_grow_to_max_model_len_end_with_length():
    prompts = [random_ids(31), random_ids(20, seed=1)]
    for result in make_llm(max_model_len=32).generate(prompts, exactly(100), use_tqdm=False):
        (output,) = result.outputs
        assert len(result.prompt_token_ids + output.token_ids) == 32
        assert output.finish_reason == "length"
        assert_greedy(result)


@pytest.mark.parametrize(("name", "value"), [("max_model_len", 5000), ("max_num_seqs", 0)])
def test_impossible_limit_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        make_llm(**{name: value})
