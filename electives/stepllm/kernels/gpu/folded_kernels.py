"""Two kernels of `fused_kernels.py`, each with a neighbour folded into it.

The residual's sum is wanted next by a norm, and a rotated key by the cache. A program that has such
a result in its registers can do the next thing too, which saves a launch and a trip through memory.
"""

# Triton reads a kernel's annotations, and they can say only which arguments are constants.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from ...model.rope import Rotation
from .fused_kernels import HEADS_PER_PROGRAM, quarantine, turn_heads


@triton.jit
def add_and_norm_row(x, update, weight, out, eps, SIZE: tl.constexpr, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    where = tl.program_id(0).to(tl.int64) * SIZE + i
    row = tl.load(x + where, i < SIZE, other=0.0) + tl.load(update + where, i < SIZE, other=0.0)
    tl.store(x + where, row, i < SIZE)
    row = row.to(tl.float32)  # only now: the sum is rounded as it is without this kernel
    scale = tl.rsqrt(tl.sum(row * row, axis=0) / SIZE + eps)
    tl.store(out + where, row * scale * tl.load(weight + i, i < SIZE).to(tl.float32), i < SIZE)


def add_and_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x += update`, and then the norm of x. Both are contiguous [tokens, hidden]."""
    rows, size = x.shape
    out = x.new_empty(rows, size)
    add_and_norm_row[(rows,)](x, update, weight, out, eps, size, triton.next_power_of_2(size))
    return out


@triton.jit
def rotate_and_write_heads(
    qkv, qk_norms, cosines, sines, q, keys, values, slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr,
):  # fmt: skip
    """As `norm_and_rotate_heads`, but keys go to the pool, and each takes its value along."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    i = tl.arange(0, TILE_HALF)[None, :]
    real = (head < HEADS + KV_HEADS) & (i < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + i
    halves = turn_heads(source, real, head < HEADS, qk_norms, cosines, sines, eps, i, HALF)
    is_query, is_key = real & (head < HEADS), real & (head >= HEADS)
    in_q = (token * HEADS + head) * (2 * HALF) + i
    in_pool = (tl.load(slots + token).to(tl.int64) * KV_HEADS + head - HEADS) * (2 * HALF) + i
    for n in tl.static_range(2):
        key, value = quarantine(halves[n], tl.load(source + (2 * KV_HEADS + n) * HALF, is_key))
        tl.store(q + in_q + n * HALF, halves[n], is_query)
        tl.store(keys + in_pool + n * HALF, key, is_key)
        tl.store(values + in_pool + n * HALF, value, is_key)


def rotate_and_write(
    qkv: Tensor,
    qk_norms: Tensor | None,
    eps: float,
    rotation: Rotation,
    pool: tuple[Tensor, Tensor],
    slots: Tensor,
) -> Tensor:
    """`norm_and_rotate`, then `write_kv` to a layer's keys and values. Returns the queries."""
    (tokens, width, head_dim), kv_heads = qkv.shape, pool[0].shape[2]
    heads, half = width - 2 * kv_heads, head_dim // 2
    q = qkv.new_empty(tokens, heads, head_dim)
    rotate_and_write_heads[tokens, triton.cdiv(heads + kv_heads, HEADS_PER_PROGRAM)](
        *(qkv, qk_norms, *rotation, q, *pool, slots, eps),
        *(heads, kv_heads, half, HEADS_PER_PROGRAM, triton.next_power_of_2(half)),
    )
    return q
