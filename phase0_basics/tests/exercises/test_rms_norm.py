"""`RMSNorm.forward`."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.model.llama import RMSNorm
from .seeded import random_tensor


def assert_equals_pytorchs(x, eps):
    size = x.shape[-1]
    ours, theirs = RMSNorm(size, eps), torch.nn.RMSNorm(size, eps)
    for norm in ours, theirs:
        norm.requires_grad_(False).weight.copy_(random_tensor(size, seed=1))
    expected = theirs(x)
    assert_close(ours(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1,), (6,), (6, 6), (3, 4, 6), (2, 1, 3, 6)])
def test_vectors_lie_along_the_last_dimension(shape):
    assert_equals_pytorchs(random_tensor(*shape) + 2, eps=1e-5)


@pytest.mark.parametrize("eps", [1e-8, 1e-5, 0.5])
def test_vectors_of_very_different_sizes_are_each_scaled_alone(eps):
    sizes = torch.tensor([[0], [1e-4], [1e-2], [1], [1e6]])
    assert_equals_pytorchs(random_tensor(5, 8) * sizes, eps)
