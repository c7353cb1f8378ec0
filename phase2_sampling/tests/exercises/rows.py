"""What the tests of the filters share."""

import random

import torch
from torch.overrides import TorchFunctionMode

from ..helpers import SEED


def filtered(keep, rows, *settings):
    """The rows after a filter has worked on them in place.

    The filter gets the tokens in a random order. Whole numbers and powers of two are exact in
    float32, so with those no cutoff depends on rounding.
    """
    order = random.Random(SEED).sample(range(len(rows[0])), len(rows[0]))
    probs = torch.tensor(rows, dtype=torch.float32)[:, order].contiguous()
    keep(probs, *settings)
    return probs[:, torch.tensor(order).argsort()].tolist()


def times(factor, row):
    return [factor * value for value in row]


class NoLongSort(TorchFunctionMode):
    """Fails when PyTorch is asked to put more than `limit` tokens of a row in order."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sort", "argsort", "msort", "topk"):
            ordered = result if isinstance(result, torch.Tensor) else result[0]
            assert ordered.shape[-1] <= self.limit, "too many tokens were put in order"
        return result
