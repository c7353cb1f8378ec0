import numpy as np
import pytest
import torch

from ...stepllm.kernels.cpu import quantized_linear
from ...stepllm.kernels.cpu.simd import WIDTH
from ..helpers import SEED, random_tensor
from .bounds import checked

multiply_codes = checked(quantized_linear.multiply_codes)


@pytest.mark.parametrize(("groups", "rows"), [(3, 7), (5, 3), (1, 1)])
def test_every_group_adds_its_scaled_dot_products_to_every_row(groups, rows):
    rng = np.random.default_rng(SEED)
    weights = rng.integers(0, 128, (groups, 8, WIDTH, 4), np.int8)  # the same, signed or not
    x_codes = rng.integers(-64, 64, (groups, rows, 32), np.int8)
    x_scales = rng.random((groups, rows), np.float32)
    starts = rng.integers(-9999, 0, (groups, rows), np.int32)
    scales, sums = random_tensor(groups, WIDTH).bfloat16(), rng.random((rows, WIDTH), np.float32)
    sums *= 1000

    dots = np.einsum("grqi,gqli->grl", x_codes.reshape(groups, rows, 8, 4), weights, dtype=np.int64)
    terms = (dots + starts[..., None]) * x_scales[..., None] * scales.float().numpy()[:, None]
    expected = sums + terms.sum(axis=0)

    bits = scales.view(torch.int16).numpy()
    multiply_codes((x_codes, x_scales, starts), weights.reshape(groups, -1), bits, sums)
    np.testing.assert_allclose(sums, expected, atol=0.5)
