"""The matrix product on codes.

Within a group both scales are constant, so the group's dot product is one of small whole numbers,
times two scales. A CPU multiplies four bytes in the room of one float, and adds them up exactly.
"""

import numpy as np
import torch

from ...quantization.layers import QuantizedLinear
from ...quantization.rounding import GROUP, bits_of, mix
from .huge_pages import Arena
from .jit import Array, inner, kernel
from .linear import BAND
from .round_inputs import Inputs, round_inputs
from .simd import WIDTH, X86, add_scaled, byte_dot, copy_lanes, prefetch, scratch
from .threads import parallel_for

# Panels of codes [panels, groups, bytes] and of scales [panels, groups, WIDTH]; bias; outputs.
Codes = tuple[Array, Array, Array, int]

ZERO = 128 if X86 else 0  # the byte that stands for a weight of 0, as `byte_dot` reads it
AHEAD = 4096  # how many bytes ahead of the arithmetic we ask for codes
MIX = mix(torch.eye(GROUP, dtype=torch.float32, device="cpu")).numpy()


def pack_codes(layer: QuantizedLinear, arena: Arena) -> Codes:
    """Cut a layer into panels of WIDTH outputs. The lanes take turns, four bytes at a time."""
    outputs, groups, size = layer.codes.shape
    count = -(-outputs // WIDTH)
    codes = arena.empty((count, groups, size // 4, WIDTH, 4), np.uint8)
    scales = arena.empty((count, groups, WIDTH), np.int16)
    codes[-1], scales[-1] = 0, 0  # for outputs that do not exist
    for lane in range(WIDTH):
        mine = layer.codes[lane::WIDTH].numpy().reshape(-1, groups, size // 4, 4)
        codes[: len(mine), :, :, lane] = mine
        scales[: len(mine), :, lane] = layer.scales[lane::WIDTH].view(torch.int16).numpy()
    if bits_of(layer.codes) == 8:
        codes -= 128 - ZERO
    bias = np.zeros(count * WIDTH, np.float32)
    bias[:outputs] = 0 if layer.bias is None else layer.bias.float().numpy()
    return codes.reshape(count, groups, -1), scales, bias, outputs


def look_up(table: Codes, rows: Array, inputs: int) -> Array:
    """weight[rows] of an 8-bit table, as float32."""
    panel, lane = np.divmod(rows, WIDTH)
    codes = table[0].reshape(*table[1].shape[:2], -1, WIDTH, 4)[panel, :, :, lane]
    scales = (table[1][panel, :, lane].astype(np.int32) << 16).view(np.float32)
    groups = (codes - np.uint8(ZERO)).view(np.int8).reshape(len(rows), -1, GROUP)
    weights = (groups * scales[..., None]) @ MIX
    return np.ascontiguousarray(weights.reshape(len(rows), -1)[:, :inputs])


@inner
def multiply_codes(x: Inputs, codes: Array, scales: Array, sums: Array) -> None:
    """sums += x @ one panel. A group's codes stay in registers while all the rows pass by."""
    x_codes, x_scales, starts = x
    for group in range(len(codes)):
        for column in range(AHEAD, AHEAD + codes.shape[1], 64):
            prefetch(codes, group, column)
        for row in range(len(sums)):
            dots = byte_dot(codes[group], x_codes[group, row], starts[group, row])
            add_scaled(sums[row], dots, scales[group], x_scales[group, row])


@inner
def apply_codes(panel: int, x: Inputs, layer: Codes, out: Array) -> None:
    codes, scales, bias = layer[0][panel], layer[1][panel], layer[2][panel * WIDTH :]
    sums = scratch(BAND)[: len(out)]  # rows of `out` lie far apart, and would crowd the CPU's cache
    for row in range(len(out)):
        copy_lanes(bias, sums[row])
    # The type tells `byte_dot` how many bits a code has, and a known size unrolls the prefetching.
    if codes.shape[1] == WIDTH * GROUP:
        multiply_codes(x, codes.view(np.int8), scales, sums)
    elif codes.shape[1] == WIDTH * GROUP // 2:
        multiply_codes(x, codes, scales, sums)
    for row in range(len(out)):
        copy_lanes(sums[row], out[row, panel * WIDTH :])


@kernel
def quantized_linear(x: Array, layer: Codes) -> Array:
    """rounded(x) @ weight.T + bias: [rows, inputs] -> [rows, outputs]."""
    codes, _, _, outputs = layer
    zero = ZERO if codes.shape[2] == WIDTH * GROUP else 8
    out = np.empty((len(x), len(codes) * WIDTH), np.float32)
    for first in range(0, len(x), BAND):
        inputs = round_inputs(x[first : first + BAND], zero)
        parallel_for(len(codes), apply_codes, (inputs, layer, out[first : first + BAND]))
    return out if out.shape[1] == outputs else np.ascontiguousarray(out[:, :outputs])
