"""Tasks are sorted by expert, and each token gets what its own experts make of it."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ...stepllm import TINY
from ...stepllm.model.model_config import read_config
from ...stepllm.model.moe import MoE, sort_by_expert
from ..helpers import SEED


class Times(nn.Module):
    """An expert that multiplies by a number, and notes the rows of each call."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls = factor, []

    def forward(self, x):
        self.calls.append(sorted(x.tolist()))
        return x * self.factor


def mixture(chosen, shares):
    """Five experts that multiply by 1, 10, ... 10,000, and a router that always answers this."""
    sizes = {"hidden_size": 2, "num_experts": 5, "experts_per_token": len(chosen[0])}
    factors = iter([1, 10, 100, 1000, 10_000])
    moe = MoE(replace(read_config(TINY), **sizes), lambda *_: Times(next(factors)))
    moe.router.weight.data.zero_()
    moe.router.forward = lambda x: (torch.tensor(chosen), torch.tensor(shares))
    return moe.requires_grad_(False)


def groups_of(chosen, num_experts):
    tasks, starts = sort_by_expert(torch.tensor(chosen), num_experts)
    assert tasks.shape == (len(chosen) * len(chosen[0]),)
    assert starts.shape == (num_experts + 1,)
    return [sorted(tasks[start:end].tolist()) for start, end in pairwise(starts.tolist())]


@pytest.mark.parametrize(
    ("chosen", "groups"),
    [
        ([[0]], [[0]]),
        ([[2], [2], [2]], [[], [], [0, 1, 2], [], []]),
        ([[4, 0, 1]], [[1], [2], [], [], [0]]),
        ([[1, 0], [0, 1], [1, 0]], [[1, 2, 5], [0, 3, 4]]),
    ],
)
def test_every_expert_has_a_group_wherever_the_idle_ones_are(chosen, groups):
    assert groups_of(chosen, len(groups)) == groups


def test_each_of_many_tasks_is_in_its_own_experts_group_and_no_other():
    rng = random.Random(SEED)
    chosen = [rng.sample(range(40), 3) for _ in range(100)]
    groups = groups_of(chosen, 40)
    assert sum(map(len, groups)) == 300
    for task, expert in enumerate(expert for choices in chosen for expert in choices):
        assert task in groups[expert]


def test_each_result_is_weighted_by_its_own_share_just_as_the_router_gave_it():
    moe = mixture([[3, 0], [0, 3], [4, 1]], [[0.5, 0.25], [0.5, 0.25], [0.125, 2.0]])
    x = torch.tensor([[1.0, -2], [4, 0], [-1, 3]])
    assert_close(moe(x), torch.tensor([[500.25, -1000.5], [1002, 0], [-1270, 3810]]))


def test_an_expert_sees_its_own_tokens_in_one_call_and_an_idle_one_is_not_called():
    moe = mixture([[3, 1], [1, 2], [3, 1], [2, 1]], [[0.5, 0.5]] * 4)
    a, b, c, d = [1.0, 2], [3.0, 4], [5.0, 6], [7.0, 8]
    moe(torch.tensor([a, b, c, d]))
    calls = [expert.calls for expert in moe.experts]
    assert calls == [[], [[a, b, c, d]], [[b, d]], [[a, c]], []]
