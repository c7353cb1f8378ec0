import pytest
import torch
from torch.nn import functional

from ...stepllm.quantization.rounding import GROUP, round_groups
from ..helpers import random_tensor


def groups_of(*rows):
    """Zeros fill up each group."""
    return functional.pad(torch.tensor(rows), (0, GROUP - len(rows[0])))


def test_each_group_has_its_own_scale_and_its_own_reach():
    groups = groups_of([1.1, -8, 2.9], [0.0, 0, 0], [-300, 100, 448], [0.004, 0.003, 2**-7])
    codes, scales = round_groups(groups, 4, torch.tensor([[-8.0], [-8], [-7], [-4]]))
    assert scales.tolist() == [[1], [0], [-64], [-(2**-9)]]
    assert codes[:, :3].tolist() == [[1, -8, 3], [0, 0, 0], [5, -2, -7], [-2, -2, -4]]
    assert not codes[:, 3:].any()


def test_a_group_of_one_sign_is_scaled_by_its_largest_weight():
    groups = torch.linspace(1, 8, GROUP) * torch.tensor([[1], [-1]])
    codes, scales = round_groups(groups, 4, -8.0)
    assert scales.tolist() == [[-1], [1]]
    assert codes[:, [0, -1]].tolist() == [[-1, -8], [-1, -8]]


@pytest.mark.parametrize(("bits", "lowest", "highest"), [(4, -8, 7), (8, -128, 127)])
def test_weights_beyond_the_codes_get_the_last_one(bits, lowest, highest):
    codes, scales = round_groups(groups_of([-512.0, 511, lowest + 1, highest - 1]), bits, -512.0)
    assert scales.tolist() == [[1]]
    assert codes[0, :4].tolist() == [lowest, highest, lowest + 1, highest - 1]


def test_codes_are_nearest_for_the_scale_after_it_has_been_rounded():
    codes, scales = round_groups(groups_of([-100.3, 90.6]), 8, -100.0)
    assert scales.tolist() == [[1]]  # with 1.003, the second code would be 90
    assert codes[0, :2].tolist() == [-100, 91]


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_groups_may_come_in_any_shape_and_are_left_unchanged(shape):
    groups = random_tensor(*shape, GROUP)
    codes, scales = round_groups(groups, 4, -7.0)
    assert torch.equal(groups, random_tensor(*shape, GROUP))
    assert codes.shape == (*shape, GROUP) and scales.shape == (*shape, 1)
    assert codes.dtype == scales.dtype == torch.float32
    assert ((codes * scales - groups).abs() <= 0.501 * scales.abs()).all()
