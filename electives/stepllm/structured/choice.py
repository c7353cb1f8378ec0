"""The simplest constraint: the answer is one of a few strings.

With "yes" and "yellow" to choose from and "ye" written, the rests are "s" and "llow". A token may
come next if a rest begins with it: "s", "l", "ll" and so on. Once a rest is empty, it may end.
"""

from collections.abc import Sequence
from typing import Self

from .constraint import FormatError, Mask, Vocabulary


class Choice:
    failure: str | None = None

    def __init__(self, choices: Sequence[str], vocabulary: Vocabulary) -> None:
        self.choices = [choice.encode() for choice in choices]
        self.vocabulary = vocabulary
        # While each byte has a token of its own, no beginning of a choice is a dead end.
        for byte in set(b"".join(self.choices)):
            if bytes([byte]) not in vocabulary.ids_of:
                raise FormatError(f"the model has no token for the byte {byte:#04x} of a choice")

    def allowed(self, token_ids: list[int], start: int = 0) -> Mask:
        """The tokens after which the answer is still the beginning of a choice."""
        vocabulary = self.vocabulary
        written = b"".join(vocabulary.bytes_of[token_id] for token_id in token_ids[start:])
        rests = [choice[len(written) :] for choice in self.choices if choice.startswith(written)]
        allowed = []
        for rest in rests:
            for length in range(1, min(len(rest), vocabulary.longest) + 1):
                allowed += vocabulary.ids_of.get(rest[:length], [])
        if b"" in rests or not rests:
            allowed += vocabulary.eos_token_ids
        return vocabulary.mask(allowed)

    def fork(self) -> Self:
        return self  # it keeps nothing from one call to the next
