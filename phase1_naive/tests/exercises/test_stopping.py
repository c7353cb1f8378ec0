"""`Request.append`."""

import pytest

from ...stepllm import SamplingParams
from ...stepllm.scheduling.request import Request


def reasons(prompt, output, max_length, stop_token_ids=()):
    """The `finish_reason` after each token of the output."""
    request = Request(
        request_id="a",
        params=SamplingParams(max_tokens=None),
        prompt_token_ids=list(prompt),
        token_ids=list(prompt),
        stop_token_ids=frozenset(stop_token_ids),
        max_length=max_length,
    )
    seen = []
    for token_id in output:
        request.append(token_id)
        seen.append(request.finish_reason)
    assert (request.prompt_token_ids, request.token_ids) == (prompt, prompt + output)
    return seen


@pytest.mark.parametrize(("prompt_length", "room"), [(1, 1), (1, 5), (7, 1), (300, 40)])
def test_prompt_and_output_together_reach_max_length(prompt_length, room):
    seen = reasons([3] * prompt_length, [4] * room, max_length=prompt_length + room)
    assert seen == [None] * (room - 1) + ["length"]


@pytest.mark.parametrize("token_id", [0, 5, 700])
@pytest.mark.parametrize("max_length", [4, 100])
def test_any_of_the_stop_tokens_ends_it_even_in_the_last_place(token_id, max_length):
    assert reasons([1], [4, 6, token_id], max_length, {0, 5, 700}) == [None, None, "stop"]


def test_token_zero_is_a_token_like_any_other():
    assert reasons([1], [0, 0, 0], 4, {5}) == [None, None, "length"]


def test_stop_token_in_the_prompt_ends_nothing():
    assert reasons([5, 1, 5], [2, 3], 100, {5}) == [None, None]
