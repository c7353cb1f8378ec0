"""Top-p without sorting the vocabulary.

All that top-p needs is a cutoff: the highest probability such that the tokens at or above it reach
the wanted share. Positive floats are ordered as their bits are, so a binary search over the bits
finds it exactly, and each of its passes is a plain sum.
"""

import numpy as np
import torch
from torch import Tensor

from .jit import Array, explain_the_wait, inner, kernel
from .threads import parallel_for


def keep_top_p(probs: Tensor, top_p: list[float]) -> None:
    if min(top_p) < 1:
        cut_rows(probs.numpy(), np.array(top_p, np.float64))


@kernel
def cut_rows(probs: Array, top_p: Array) -> None:
    parallel_for(len(probs), cut_row, (probs, top_p))


@inner
def cut_row(row: int, probs: Array, top_p: Array) -> None:
    if top_p[row] < 1:
        cut(probs[row], top_p[row])


@inner
def cut(probs: Array, top_p: float) -> None:
    """Zero all but the likeliest tokens that together have `top_p` of the row's sum."""
    wanted = max(top_p * mass_from(probs, 0), 1e-45)  # above 0, so that the best token survives
    bits = 0
    for bit in range(30, -1, -1):
        if mass_from(probs, bits | 1 << bit) >= wanted:
            bits |= 1 << bit
    cutoff = np.int32(bits).view(np.float32)
    for i in range(len(probs)):
        probs[i] = probs[i] if probs[i] >= cutoff else np.float32(0)


@inner
def mass_from(probs: Array, bits: int) -> float:
    """The sum of the probabilities that are at least the float with these bits."""
    cutoff, total = np.int32(bits).view(np.float32), np.float32(0)
    for i in range(len(probs)):
        total += probs[i] if probs[i] >= cutoff else np.float32(0)
    return float(total)


def warm_up() -> None:
    """Run the kernel now, so that no request waits for the compiler."""
    with explain_the_wait():
        keep_top_p(torch.ones(1, 2, dtype=torch.float32, device="cpu"), [0.5])
