import pytest
import torch
from torch.nn import functional

from ...stepllm.kernels.cpu import fused_kernels
from ..helpers import random_tensor
from .bounds import checked

normalize = checked(fused_kernels.normalize)


@pytest.mark.parametrize("size", [1, 3, 70])
@pytest.mark.parametrize(("scale", "eps"), [(1, 1e-6), (0.1, 0.01), (1e4, 0.5), (0, 1e-6)])
def test_out_is_filled_with_the_norm_and_the_inputs_stay(size, scale, eps):
    x, weight = random_tensor(size) * scale, random_tensor(size, seed=1)
    inputs, out = torch.stack([x, weight]), torch.full([size], torch.nan)
    normalize(x.numpy(), weight.numpy(), eps, out.numpy())
    assert torch.equal(torch.stack([x, weight]), inputs)
    torch.testing.assert_close(out, functional.rms_norm(x, [size], weight, eps))


def test_out_may_be_x_itself():
    x, weight = torch.tensor([2.0, -4.0, 0.0, 6.0]), torch.tensor([1.0, 3.0, 5.0, -2.0])
    normalize(x.numpy(), weight.numpy(), 2.0, x.numpy())
    torch.testing.assert_close(x, torch.tensor([0.5, -3.0, 0.0, -3.0]))
