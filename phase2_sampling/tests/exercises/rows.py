"""What the tests of the filters share."""

import random

import torch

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
