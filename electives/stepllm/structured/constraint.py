"""A constraint says which tokens may come next, as a mask: a bit for each token id.

It is asked with all the tokens so far. From one call to the next they may grow or be cut back, and
the last may take the place of another, as after a wrong draft. So the engine may preempt a request,
try drafts on it or undo a step, and need not tell its constraint.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..text.spelling import Spelling

Mask = NDArray[np.uint8]  # token i has bit i % 8 of byte i // 8
MAX_CHARACTERS = 100_000  # of a schema, a regular expression, a grammar, or all choices together


class FormatError(ValueError):
    """A format that cannot be enforced."""


def check_size(what: str, size: int, limit: int = MAX_CHARACTERS) -> None:
    if size > limit:
        raise FormatError(f"it has {size} {what}, and the limit is {limit}")


class Constraint(Protocol):
    failure: str | None  # why it has had to give up, if it has

    def allowed(self, token_ids: list[int], start: int = 0) -> Mask:
        """The answer begins at `start`. Never empty: with no way to go on, it may only end."""

    def fork(self) -> Self:
        """One for another answer."""


class Vocabulary:
    """A format is about text and the model writes tokens. Bytes are where the two meet."""

    def __init__(
        self,
        spelling: Spelling,
        size: int,
        eos_token_ids: Collection[int],
        tags: Mapping[int, str] | None = None,
    ) -> None:
        self.eos_token_ids = sorted(i for i in eos_token_ids if i < size)
        written = (tags[i].encode() if tags and i in tags else spelling[i][1] for i in range(size))
        self.bytes_of = [b"" if i in eos_token_ids else data for i, data in enumerate(written)]
        self.longest = max(map(len, self.bytes_of))
        ids_of = defaultdict(list)
        for token_id, data in enumerate(self.bytes_of):
            if data:  # a special token, unless it is a tag, has no place in a format
                ids_of[data].append(token_id)
        self.ids_of = dict(ids_of)

    def mask(self, token_ids: list[int]) -> Mask:
        mask = np.zeros(len(self.bytes_of), bool)
        mask[token_ids] = True
        return np.packbits(mask, bitorder="little")
