"""Causal multi-head attention, and the rotation that tells it where tokens are."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from ..stepllm import TINY
from ..stepllm.model.model_config import read_config
from ..stepllm.model.rope import frequencies, rotate, rotation_at
from .helpers import attend, random_tensor

SPEEDS = torch.tensor([1.0, 0.1, 0.01, 0.001])


def qkv(tokens):
    return random_tensor(3, tokens, 2, 8)  # each [tokens, heads, head_dim]


def turned(x, position):
    return rotate(x, rotation_at(torch.tensor([position]), SPEEDS))


@pytest.mark.parametrize("tokens", [1, 2, 7])
def test_attention_equals_pytorchs(tokens):
    q, k, v = qkv(tokens)
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), is_causal=True)
    assert_close(attend(q, k, v), expected.transpose(0, 1))


def test_later_tokens_do_not_change_earlier_results():
    q, k, v = qkv(6)
    assert_close(attend(q, k, v)[:4], attend(q[:4], k[:4], v[:4]))


def test_equal_keys_give_the_average_of_the_values_so_far():
    q, k, v = qkv(5)
    average = v.cumsum(dim=0) / torch.arange(1, 6)[:, None, None]
    assert_close(attend(q, torch.ones_like(k), v), average)


def test_heads_are_independent():
    q, k, v = qkv(5)
    assert_close(attend(q, k, v)[:, 1:], attend(q[:, 1:], k[:, 1:], v[:, 1:]))


def test_huge_scores_do_not_overflow():
    q, k, v = qkv(5)
    assert attend(q * 1e4, k, v).isfinite().all()


def test_frequencies_fall_geometrically_from_one():
    config = replace(read_config(TINY), head_dim=8, rope_theta=10_000.0)
    assert_close(frequencies(config), SPEEDS)


def test_rotation_turns_each_element_with_its_partner_in_the_other_half():
    x = torch.tensor([[[1.0, 0, 0, 0, 0, 1, 0, 0]]])
    expected = [math.cos(2), -math.sin(0.2), 0, 0, math.sin(2), math.cos(0.2), 0, 0]
    assert_close(turned(x, 2), torch.tensor([[expected]]))


def test_score_depends_on_distance_and_not_on_position():
    q, k, _ = qkv(1)

    def score(query_position, key_position):
        return (turned(q, query_position) * turned(k, key_position)).sum().item()

    assert score(5, 2) == pytest.approx(score(105, 102), abs=1e-4)
    assert score(5, 2) != pytest.approx(score(5, 4), abs=1e-2)
