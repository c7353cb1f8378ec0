import math

import pytest
import torch

from ...stepllm.model.rope import rotation_at
from ..helpers import random_tensor
from ..test_triton_kernels import CAN_RUN, DEVICE, FULL, HALF, assert_near
from .bounds import launch

pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs Triton, on a GPU or interpreted")

if CAN_RUN:
    from ...stepllm.kernels.gpu.folded_kernels import add_and_norm_row, rotate_and_write_heads
    from ...stepllm.kernels.gpu.fused_kernels import norm_and_rotate


@pytest.mark.parametrize("dtype", [FULL, HALF])
@pytest.mark.parametrize(("size", "tile", "eps"), [(5, 8, 0.01), (64, 64, 0.5)])
def test_each_program_adds_its_row_in_place_and_writes_the_norm_of_the_sum(size, tile, eps, dtype):
    scales = torch.tensor([[0.1], [1000], [0], [1]])  # the second's squares overflow 16 bits
    x, update = (random_tensor(2, 4, size) * scales).to(DEVICE, dtype)
    weight, out = random_tensor(size, seed=1).to(x), torch.full_like(x, 77)
    total, kept = x + update, update.clone()
    expected = torch.rms_norm(total.double(), [size], weight.double(), eps)
    total[3], expected[3] = x[3], 77  # this row has no program
    launch(add_and_norm_row, (3,), x, update, weight, out, eps, size, tile)
    assert torch.equal(x, total) and torch.equal(update, kept)
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "half", "normalised", "dtype"),
    [(15, 3, 6, True, FULL), (4, 1, 8, False, HALF)],  # the first has keys in two tiles of heads
)
def test_queries_go_to_q_and_keys_and_values_to_their_slots_and_nothing_else_is_written(
    heads, kv_heads, half, normalised, dtype
):
    qkv = random_tensor(3, heads + 2 * kv_heads, 2 * half).to(DEVICE, dtype)
    norms = random_tensor(2, 2 * half, seed=1).to(qkv) if normalised else None
    positions, slots = torch.tensor([[5, 0, 900], [7, 0, 4]], device=DEVICE)
    rotation = rotation_at(positions, random_tensor(half, seed=2).to(DEVICE))
    q = qkv.new_full((4, heads, 2 * half), 77)  # its last row has no program
    keys, values = random_tensor(2, 9, kv_heads, 2 * half, seed=3).to(qkv)

    kept, all_q, all_keys, all_values = (x.clone() for x in (qkv, q, keys, values))
    unfolded = norm_and_rotate(qkv, kv_heads, norms, 0.1, rotation)
    all_q[:3], all_keys[slots], all_values[slots] = unfolded

    grid, sizes = (3, math.ceil((heads + kv_heads) / 16)), (heads, kv_heads, half, 16, 8)
    launch(rotate_and_write_heads, grid, qkv, norms, *rotation, q, keys, values, slots, 0.1, *sizes)
    assert_near(q, all_q.double())
    assert_near(keys, all_keys.double())
    assert torch.equal(values, all_values) and torch.equal(qkv, kept)
