"""`Tape.add`."""

import random

from ...stepllm.server.page.recorder import Tape
from ..helpers import SEED


def test_the_tape_holds_the_longest_ending_that_fits_or_else_the_newest_frame():
    rng, tape, added = random.Random(SEED), Tape(10), []
    for step, size in enumerate([4, 6, 1, 11, 12, 1, 1, 1, 9, *rng.choices(range(13), k=100)]):
        added.append(({"step": step}, size))
        tape.add(*added[-1])
        endings = [added[start:] for start in range(len(added))]
        kept = next((e for e in endings if sum(size for _, size in e) <= 10), added[-1:])
        assert list(tape.entries) == kept
        assert tape.num_bytes == sum(size for _, size in kept)
        assert tape.dropped == len(added) - len(kept)
