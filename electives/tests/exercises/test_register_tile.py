import numpy as np
import pytest
from numba.extending import register_jitable

from ...stepllm.kernels.cpu import linear
from ...stepllm.kernels.cpu.simd import LANES, ROWS, load, store
from ..helpers import random_tensor
from .bounds import checked


@register_jitable(_nrt=False)
def load_inside(matrix, row):
    if not 0 <= row < len(matrix):
        raise IndexError("loaded a row that does not exist")
    return load(matrix, row)


@register_jitable(_nrt=False)
def store_inside(matrix, row, vector):
    if not 0 <= row < len(matrix):
        raise IndexError("stored a row that does not exist")
    store(matrix, row, vector)


multiply_tile = checked(linear.multiply_tile, load=load_inside, store=store_inside)


@pytest.mark.parametrize("rows", range(1, ROWS + 1))
@pytest.mark.parametrize(("depth", "spare"), [(37, 0), (1, 2), (8, 2)])
def test_the_product_is_added_to_its_rows_and_lanes_and_to_nothing_else(rows, depth, spare):
    weight = random_tensor(LANES, depth).bfloat16()
    (panel,), _ = linear.pack(weight)  # two weights in each element, which `load` takes apart
    a = random_tensor(rows + spare, depth, seed=1).numpy()
    out = random_tensor(rows + spare, LANES + spare, seed=2).numpy()
    expected, kept = out.copy(), a.copy()
    expected[:rows, :LANES] += a[:rows] @ weight.float().numpy().T
    multiply_tile(a, panel, out, rows)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_array_equal(a, kept)
