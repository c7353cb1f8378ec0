"""`penalize`."""

import pytest
import torch

from ...stepllm.sampling.filters import penalize
from ..helpers import make_request


def penalized(values, request):
    logits = torch.tensor(values, dtype=torch.float32)
    (result,) = penalize(logits[None], [request]).tolist()
    assert logits.tolist() == values, "the logits must stay as they are"
    return result


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [(4.0, [256, 0.125, 0, -2, -4096, 3]), (0.5, [2048, 1, 0, -0.25, -512, 3])],
)
def test_sign_alone_decides_between_dividing_and_multiplying(penalty, expected):
    request = make_request([0, 1, 2, 3, 4], repetition_penalty=penalty)
    assert penalized([1024, 0.5, 0, -0.5, -1024, 3], request) == pytest.approx(expected)


def test_repetition_counts_a_token_once_wherever_and_however_often_it_occurs():
    request = make_request([0, 1, 1, 1], output=[1, 2, 2, 2, 4], repetition_penalty=2.0)
    assert penalized([8] * 5, request) == pytest.approx([4, 4, 4, 8, 4])


def test_output_starts_just_after_the_prompt():
    request = make_request([1, 2, 3], output=[0, 1, 4, 1, 1, 4], frequency_penalty=0.5)
    assert penalized([0] * 6, request) == pytest.approx([-0.5, -1.5, 0, 0, -1, 0])


@pytest.mark.parametrize("penalty", [1.5, -2.0])
def test_presence_counts_once_however_often(penalty):
    request = make_request([3], output=[0, 1, 1, *[2] * 300], presence_penalty=penalty)
    assert penalized([0] * 5, request) == pytest.approx([-penalty] * 3 + [0, 0])


def test_before_any_output_only_repetition_has_an_effect():
    options = {"repetition_penalty": 2.0, "presence_penalty": 1.0, "frequency_penalty": 1.0}
    assert penalized([4, -4, 4], make_request([0, 1], **options)) == pytest.approx([2, -8, 4])


def test_repetition_comes_first_even_if_the_others_change_the_sign():
    options = {"repetition_penalty": 2.0, "presence_penalty": 2.0, "frequency_penalty": 0.25}
    request = make_request([0], output=[1, 1], **options)
    assert penalized([1, 1, 1], request) == pytest.approx([0.5, -2, 1])


def test_without_penalties_nothing_changes():
    assert penalized([1, -2, 3], make_request([0], output=[1])) == [1, -2, 3]


def test_each_row_has_its_own_prompt_output_and_settings():
    requests = [
        make_request([0], output=[1]),
        make_request([0, 1], output=[2, 2], repetition_penalty=2.0, frequency_penalty=0.5),
        make_request([2], repetition_penalty=4.0, presence_penalty=2.0),
        make_request([1, 1, 1], output=[0, 0], presence_penalty=1.0, frequency_penalty=2.0),
    ]
    logits = torch.tensor([[1.0, 2, 3], [4, -6, 8], [12, 16, 20], [7, 9, 11]])
    expected = [[1, 2, 3], [2, -12, 3], [12, 16, 5], [2, 9, 11]]
    assert penalize(logits, requests).tolist() == expected


def test_each_call_counts_the_tokens_that_the_request_has_by_then():
    request = make_request([2], frequency_penalty=1.0)
    for new, expected in (
        ([], [0, 0, 0]),
        ([0], [-1, 0, 0]),
        ([], [-1, 0, 0]),
        ([1, 0], [-2, -1, 0]),
    ):
        request.token_ids += new
        assert penalized([0] * 3, request) == pytest.approx(expected)
