from itertools import pairwise

import pytest
import torch

from ...stepllm.tensor_parallel.split import split_column, split_row
from ..helpers import random_tensor


def test_a_column_part_is_a_view_of_just_those_outputs():
    weight, bias = torch.arange(10.0).view(5, 2), torch.arange(5.0)
    weights, biases = split_column(weight, range(1, 3)), split_column(bias, range(1, 3))
    assert weights.tolist() == [[2, 3], [4, 5]] and biases.tolist() == [1, 2]
    weight += 100
    bias += 100
    assert weights.tolist() == [[102, 103], [104, 105]] and biases.tolist() == [101, 102]


def test_a_row_part_of_a_weight_is_a_view_of_just_those_inputs():
    weight = torch.arange(10.0).view(2, 5)
    part = split_row(weight, range(1, 3))
    assert part.tolist() == [[1, 2], [6, 7]]
    weight += 100
    assert part.tolist() == [[101, 102], [106, 107]]


@pytest.mark.parametrize("edges", [[0, 6], [0, 3, 6], [0, 1, 2, 6], [0, 5, 7, 8, 20]])
def test_the_ranks_biases_add_up_to_one_and_the_original_is_unchanged(edges):
    bias = random_tensor(6)
    parts = [split_row(bias, range(start, stop)) for start, stop in pairwise(edges)]
    assert torch.equal(bias, random_tensor(6))
    assert all(part.shape == bias.shape for part in parts)
    torch.testing.assert_close(sum(parts), bias)
