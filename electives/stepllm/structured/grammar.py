"""Schemas, regular expressions and grammars, by way of `llguidance`.

Its mask means the same as that of a choice. But JSON has endlessly many beginnings, and trying each
token against a parser would take longer than the model does. So it keeps the vocabulary in a tree
of bytes, and drops a whole branch at the first byte that the parser refuses.
"""

from copy import copy
from typing import Self

import llguidance
import numpy as np

from .constraint import FormatError, Mask, Vocabulary
from .trial import new_matcher, reason, try_elsewhere


def regex_rule(regex: str) -> str:
    return f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/"


class Tokens:
    """Our vocabulary, in the shape of the tokenizer that `llguidance` wants."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self.eos_token_id = vocabulary.bytes_of, vocabulary.eos_token_ids[0]
        wrapper = llguidance.TokenizerWrapper(self)
        self.tree = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.eos_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        return []  # it would encode text only to force tokens on the model, and that is off


class Grammar:
    failure: str | None = None

    def __init__(self, source: str, vocabulary: Vocabulary, tokens: Tokens) -> None:
        try:
            self.matcher = new_matcher(tokens.tree, try_elsewhere(source))
        except ValueError as error:
            raise FormatError(str(error)) from None
        self.size = len(vocabulary.bytes_of)
        self.ending = vocabulary.mask(vocabulary.eos_token_ids)
        self._read: list[int] | None = []  # the tokens that the matcher has taken in

    def allowed(self, output: list[int]) -> Mask:
        bits = self.matcher.compute_bitmask() if self._catch_up(output) else None
        if self.matcher.is_error():  # a mask took more work than it may, or the grammar is stuck
            self.failure = f"the format could not be kept to: {reason(self.matcher)}"
        if bits is None or self.failure:
            return self.ending
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=self.size, bitorder="little")
        return mask.view(bool)

    def _catch_up(self, output: list[int]) -> bool:
        """Take the matcher to the end of `output`. Return False if the grammar forbids it."""
        read, self._read = self._read, None  # if Ctrl-C lands in here, the next call starts over
        if read is None:
            self.matcher.reset()
            read = []
        common = min(len(read), len(output))
        while read[:common] != output[:common]:  # drafts that were rejected
            common -= 1
        if common < len(read):
            self.matcher.rollback(len(read) - common)
        end = common + self.matcher.try_consume_tokens(output[common:])
        self._read = output[:end]
        return end == len(output)

    def fork(self) -> Self:
        """Of a grammar that has not been used. Copying is far cheaper than compiling."""
        twin = copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin
