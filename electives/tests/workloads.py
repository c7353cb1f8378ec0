"""The fixed workloads behind the counted claims. Each returns prompts and output lengths."""

import random

from .helpers import model


def uneven():
    """50 short prompts. Output lengths are geometric with mean 20, and at most 64."""
    rng, lengths = random.Random(0), []
    for _ in range(50):
        length = 1
        while length < 64 and rng.random() >= 1 / 20:
            length += 1
        lengths.append(length)
    return [draw_ids(rng, 8) for _ in lengths], lengths


def mixed():
    """32 requests, with prompts and outputs of 12 to 128 tokens."""
    rng, prompts, lengths = random.Random(0), [], []
    for _ in range(32):
        prompts.append(draw_ids(rng, rng.randint(12, 128)))
        lengths.append(rng.randint(12, 128))
    return prompts, lengths


def draw_ids(rng, length):
    return [rng.randrange(model().config.vocab_size) for _ in range(length)]


def static_forward_calls(lengths, slots):
    """A static batch takes as many forward calls as its longest answer has tokens."""
    return sum(max(lengths[first : first + slots]) for first in range(0, len(lengths), slots))
