"""`biases`. End-of-sequence is 0 or 1 here, and the user's own stop tokens are 8 and 9."""

import pytest

from ...stepllm import SamplingParams
from ...stepllm.sampling.adjust import SHUN, biases
from ...stepllm.scheduling.request import Request
from ..helpers import SEED

CONSTRAINT = object()


def request_with(length, constraint=None, stop_token_ids=(8, 9), **fields):
    """One whose answer has `length` tokens."""
    params, prompt = SamplingParams(stop_token_ids=stop_token_ids, **fields), [4] * (5 + SEED % 9)
    endings = frozenset({0, 1, *params.stop_token_ids})
    token_ids = prompt + [4] * length
    return Request("a", params, prompt, token_ids, endings, 99, 0, None, constraint=constraint)


def added(request):
    """What each token's logit gains in all."""
    totals = {}
    for token_id, amount in biases(request):
        totals[token_id] = totals.get(token_id, 0) + amount
    return totals


def shunned(*token_ids):
    return dict.fromkeys(token_ids, SHUN)


@pytest.mark.parametrize("min_tokens", [1, 3, 12])
def test_every_ending_is_shunned_until_the_answer_alone_has_min_tokens(min_tokens):
    for length in range(min_tokens + 3):
        expected = shunned(0, 1, 8, 9) if length < min_tokens else {}
        assert added(request_with(length, min_tokens=min_tokens)) == expected


def test_a_bias_on_an_ending_neither_lifts_the_shunning_nor_is_lost_to_it():
    bias = {0: 100, 5: -3, 9: 0.5}
    request = request_with(0, min_tokens=1, logit_bias=bias)
    assert added(request) == {5: -3} | shunned(0, 1, 8, 9)
    request.token_ids.append(4)
    assert added(request) == bias


def test_a_constraint_with_ignore_eos_leaves_only_the_users_own_stop_tokens_free():
    def at(length, **fields):
        return added(request_with(length, CONSTRAINT, ignore_eos=True, **fields))

    assert at(1, min_tokens=2) == shunned(0, 1, 8, 9)
    assert at(2, min_tokens=2) == at(0, stop_token_ids=None) == shunned(0, 1)
    assert at(0, stop_token_ids=[1, 8]) == shunned(0)
    assert at(0, logit_bias={5: 2, 8: -1}) == {5: 2, 8: -1} | shunned(0, 1)


def test_a_constraint_or_ignore_eos_alone_shuns_nothing():
    assert added(request_with(0, CONSTRAINT)) == added(request_with(0, ignore_eos=True)) == {}
