import pytest
import torch

from ..helpers import random_tensor
from ..test_triton_kernels import CAN_RUN, DEVICE, FULL, HALF, assert_near
from .bounds import launch

pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs Triton, on a GPU or interpreted")

if CAN_RUN:
    from ...stepllm.kernels.gpu.fused_kernels import rms_norm_row


@pytest.mark.parametrize("dtype", [FULL, HALF])
@pytest.mark.parametrize(("size", "tile", "eps"), [(5, 8, 0.01), (64, 64, 0.5)])
def test_each_program_writes_the_norm_of_its_own_row_and_nothing_else(size, tile, eps, dtype):
    scales = torch.tensor([[0.1], [1000], [0], [1], [1]])  # the second's squares overflow 16 bits
    x = (random_tensor(5, size) * scales).to(DEVICE, dtype)
    weight, out = random_tensor(size, seed=1).to(x), torch.full_like(x, 77)
    kept = x.clone()
    expected = torch.rms_norm(x.double(), [size], weight.double(), eps)
    expected[4] = 77  # this row has no program
    launch(rms_norm_row, (4,), x, weight, out, eps, size, tile)
    assert_near(out, expected)
    assert torch.equal(x, kept)
