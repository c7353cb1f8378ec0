"""`distribution`."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.sampling.sampler import distribution
from ..helpers import make_request, random_tensor

WEIGHTS = [2, 16, 1, 8, 4]  # at temperature 1
LOGITS = torch.tensor(WEIGHTS).log()


def assert_in_proportion(logits, settings, expected):
    """One row, one dict of settings and one list of weights for each request."""
    requests = [make_request([0], output=[1], **options) for options in settings]
    before, expected = logits.clone(), torch.as_tensor(expected, dtype=torch.float32)
    probs = distribution(logits, requests).float()
    assert torch.equal(logits, before), "the logits must stay as they are"
    assert probs.isfinite().all() and (probs >= 0).all()
    shares = [rows / rows.sum(dim=-1, keepdim=True) for rows in (probs, expected)]
    assert_close(*shares, atol=1e-7, rtol=2e-3)


def test_each_row_has_its_own_temperature():
    settings = [{"temperature": t} for t in (1, 0.5, 2, 1e6)]
    expected = [WEIGHTS, [4, 256, 1, 64, 16], [2**0.5, 4, 1, 8**0.5, 2], [1] * 5]
    assert_in_proportion(LOGITS.repeat(4, 1), settings, expected)


def test_rows_far_apart_neither_overflow_nor_vanish():
    logits = LOGITS + torch.tensor([[-1000], [0], [1000]])
    assert_in_proportion(logits, [{}] * 3, [WEIGHTS] * 3)


@pytest.mark.parametrize("temperature", [2e-5, 1e-3])
def test_cold_row_that_is_not_greedy_splits_its_weight_between_equals(temperature):
    logits = torch.tensor([[30.0, -500, 30, 29], [-40, -41, -900, -40]])
    assert_in_proportion(logits, [{"temperature": temperature}] * 2, [[1, 0, 1, 0], [1, 0, 0, 1]])


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5])
def test_greedy_row_has_weight_on_its_own_best_token_alone(temperature):
    logits = torch.tensor([[0, 0, 0], [1e-6, 0, -1e-6], [0, 0, 0], [-9, -8, -7], [2, 3, 2]])
    cold = {"temperature": temperature}
    expected = [[1, 1, 1], [1, 0, 0], [1, 1, 1], [0, 0, 1], [0, 1, 0]]
    assert_in_proportion(logits, [{}, cold, {}, cold, cold | {"top_k": 2, "top_p": 0.9}], expected)


def test_penalties_come_before_the_temperature_and_the_greedy_choice():
    logits = LOGITS.repeat(3, 1)
    logits[:2, 1] += 1
    settings = [
        {"presence_penalty": 1.0, "temperature": 0.5},
        {"presence_penalty": 2.0, "temperature": 0},
        {},
    ]
    assert_in_proportion(logits, settings, [[4, 256, 1, 64, 16], [0, 0, 0, 1, 0], WEIGHTS])


FILTERS = [
    ({}, WEIGHTS),
    ({"top_k": 1}, [0, 16, 0, 0, 0]),
    ({"top_k": 4}, [2, 16, 0, 8, 4]),
    ({"top_p": 0.8}, [0, 16, 0, 8, 4]),
    ({"top_p": 0.0}, [0, 16, 0, 0, 0]),
    ({"min_p": 0.1}, [2, 16, 0, 8, 4]),
    ({"top_k": -1, "top_p": 0.95}, [2, 16, 0, 8, 4]),
    ({"top_k": 5, "top_p": 0.8}, [0, 16, 0, 8, 4]),
    ({"top_k": 10**9, "top_p": 0.8}, [0, 16, 0, 8, 4]),
    ({"top_k": 3, "top_p": 0.8}, [0, 16, 0, 8, 0]),  # a share of what top-k has left
    ({"top_k": 4, "top_p": 0.83}, [0, 16, 0, 8, 4]),  # taken only once
    ({"top_p": 0.6, "min_p": 0.3}, [0, 16, 0, 8, 0]),  # min-p comes last
    ({"top_p": 0.8, "min_p": 0.2}, [0, 16, 0, 8, 4]),
    ({"temperature": 0.5, "top_p": 0.7}, [0, 1, 0, 0, 0]),  # the temperature comes first
    ({"temperature": 0.5, "min_p": 0.1}, [0, 4, 0, 1, 0]),
]


@pytest.mark.parametrize(("settings", "expected"), FILTERS)
def test_filters_apply_in_order_to_a_lone_row(settings, expected):
    assert_in_proportion(LOGITS.repeat(1, 1), [settings], [expected])


def test_each_row_of_a_batch_has_its_own_filters():
    settings, expected = zip(*FILTERS, strict=True)
    assert_in_proportion(LOGITS.repeat(len(FILTERS), 1), settings, expected)


def test_top_p_keeps_more_tokens_than_its_neighbours_top_k():
    settings = [{"top_k": 2, "top_p": 0.9}, {"top_p": 0.95}, {"top_k": 0, "top_p": 0.8}]
    expected = [[0, 16, 0, 8, 0], [2, 16, 0, 8, 4], [0, 16, 0, 8, 4]]
    assert_in_proportion(LOGITS.repeat(3, 1), settings, expected)


def test_default_settings_give_the_models_own_distribution():
    logits = random_tensor(3, 300) * 3
    assert_in_proportion(logits, [{}] * 3, logits.softmax(dim=-1))
