"""The matrix product on codes. They cross the GPU's memory small, and are widened in registers.

Tensor cores are quick enough in 16 bits, so the inputs are only mixed here, and not rounded.
"""

# Triton reads a kernel's annotations, and they can say only which arguments are constants.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from ...quantization.rounding import bits_of

TILE_ROWS, TILE_OUTPUTS = 16, 64


@triton.jit
def hadamard():
    """The matrix of `mix`, unscaled: -1 where row and column share an odd number of bits."""
    shared = tl.arange(0, 32)[:, None] & tl.arange(0, 32)[None, :]
    odd = (shared ^ shared >> 1 ^ shared >> 2 ^ shared >> 3 ^ shared >> 4) & 1
    return 1 - 2 * odd


@triton.jit(do_not_specialize=["rows"])
def multiply_codes(
    x,
    codes,
    scales,
    bias,
    out,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    i, real = tl.arange(0, 32), output < OUTPUTS
    dtype: tl.constexpr = x.dtype.element_ty
    size: tl.constexpr = 4 * BITS  # of a group, in bytes
    signs = hadamard().to(dtype)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for group in range(GROUPS):
        k = group * 32 + i[None, :]
        inputs = tl.load(x + row * INPUTS + k, (row < rows) & (k < INPUTS), other=0.0)
        mixed = tl.dot(inputs, signs, input_precision="ieee") * 32**-0.5
        where = output * GROUPS + group
        stored = tl.load(codes + where * size + i[:, None] % size, real, other=0).to(tl.int32)
        weights = (stored >> i[:, None] // size * 4 & 2**BITS - 1) - 2 ** (BITS - 1)
        dots = tl.dot(mixed.to(dtype), weights.to(dtype), input_precision="ieee")
        total += dots * tl.load(scales + where, real, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + output, real, other=0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, total, (row < rows) & real)


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x @ dequantize(codes, scales).T + bias: [rows, inputs] -> [rows, outputs]."""
    (rows, inputs), (outputs, groups) = x.shape, scales.shape
    out = x.new_empty(rows, outputs)
    multiply_codes[triton.cdiv(rows, TILE_ROWS), triton.cdiv(outputs, TILE_OUTPUTS)](
        *(x.contiguous(), codes, scales, bias, out, rows),
        *(inputs, outputs, groups, bits_of(codes), TILE_ROWS, TILE_OUTPUTS),
    )
    return out
