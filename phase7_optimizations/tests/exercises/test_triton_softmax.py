import pytest
import torch

from ..helpers import random_tensor
from ..test_triton_kernels import CAN_RUN, DEVICE, FULL, HALF

pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs Triton, on a GPU or interpreted")

if CAN_RUN:
    import triton
    import triton.language as tl

    from ...stepllm.kernels.gpu.flash_attention import online_softmax

    @triton.jit
    def take_in(scores, v, best, total, mixed):
        """One call on 16 rows, 32 keys and a DIM of 64. It updates the last three tensors."""
        row, key, d = tl.arange(0, 16), tl.arange(0, 32), tl.arange(0, 64)
        scores, v = scores + row[:, None] * 32 + key[None, :], v + key[:, None] * 64 + d[None, :]
        best, total, mixed = best + row, total + row, mixed + row[:, None] * 64 + d[None, :]
        new = online_softmax(
            tl.load(scores), tl.load(v), tl.load(best), tl.load(total), tl.load(mixed)
        )
        for i in tl.static_range(3):
            tl.static_assert(new[i].dtype == tl.float32, "the results must be float32")
        tl.store(best, new[0])
        tl.store(total, new[1])
        tl.store(mixed, new[2])


def after_three_tiles(scores, values):
    """best, total and mixed, for scores [16, 96] and values [96, 64]."""
    state = [x.to(DEVICE) for x in (torch.full([16], -1e30), torch.zeros(16), torch.zeros(16, 64))]
    for tile, v in zip(scores.chunk(3, dim=1), values.chunk(3), strict=True):
        take_in[(1,)](tile.contiguous().to(DEVICE), v.to(DEVICE), *state)
    return [x.cpu() for x in state]


def assert_whole_softmax(scores, values):
    best, total, mixed = after_three_tiles(scores, values)
    weights, tolerance = scores.softmax(dim=1), 1e-3 if values.dtype == FULL else 0.03
    assert torch.equal(best, scores.amax(dim=1))
    torch.testing.assert_close(1 / total, weights.amax(dim=1), atol=0, rtol=tolerance)
    expected = weights @ values.float()
    torch.testing.assert_close(mixed / total[:, None], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [FULL, HALF])
def test_tiles_add_up_to_the_softmax_over_the_whole_however_far_apart_the_scores(dtype):
    spreads, centres = torch.logspace(0, 2.5, 16), torch.linspace(-300, 300, 16)
    scores = random_tensor(16, 96) * spreads[:, None] + centres[:, None]
    scores[0, 32] = scores[1, 95] = scores[2, 0] = 500  # at the tiles' edges
    assert_whole_softmax(scores, random_tensor(96, 64, seed=1).to(dtype))


def test_masked_scores_weigh_nothing_even_if_they_fill_a_tile():
    scores = random_tensor(16, 96) - 50
    scores[0, :32] = scores[1, 32:64] = scores[2, 1:] = scores[3, :95] = -torch.inf
    assert_whole_softmax(scores, random_tensor(96, 64, seed=1))
