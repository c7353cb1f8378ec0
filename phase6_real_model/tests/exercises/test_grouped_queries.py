"""Each run of consecutive heads is multiplied by one shared head."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.model.attention import grouped_matmul
from ..helpers import random_tensor


def test_six_heads_use_three_kv_heads_in_pairs():
    a = torch.tensor([1.0, 2, 3, 4, 5, 6]).view(6, 1, 1)
    b = torch.tensor([1.0, -100, 10_000]).view(3, 1, 1)
    expected = torch.tensor([1.0, 2, -300, -400, 50_000, 60_000]).view(6, 1, 1)
    assert_close(grouped_matmul(a, b), expected)


@pytest.mark.parametrize("batch", [(), (1,), (3, 2)])
@pytest.mark.parametrize(("n", "m", "p"), [(1, 5, 7), (7, 1, 5), (5, 7, 1), (3, 3, 3)])
def test_each_head_gets_the_product_with_its_own_kv_head(batch, n, m, p):
    a = random_tensor(*batch, n, 12, 2 * m)[..., ::2].transpose(-3, -2)  # Neither is contiguous.
    b = random_tensor(*batch, p, 3, m, seed=1).movedim(-3, -1)
    result = grouped_matmul(a, b)
    assert result.shape == (*batch, 12, n, p)
    for head, kv_head in enumerate([0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]):
        expected = a[..., head, :, :] @ b[..., kv_head, :, :]
        assert_close(result[..., head, :, :], expected, atol=1e-4, rtol=0)
