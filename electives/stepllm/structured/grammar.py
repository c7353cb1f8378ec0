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
        self.ending = vocabulary.mask(vocabulary.eos_token_ids)
        self._read: int | None = 0  # how many tokens the matcher has taken in

    def allowed(self, token_ids: list[int], start: int = 0) -> Mask:
        bits = self.matcher.compute_bitmask() if self._catch_up(token_ids, start) else None
        if self.matcher.is_error():  # a mask took more work than it may, or the grammar is stuck
            self.failure = f"the format could not be kept to: {reason(self.matcher)}"
        if bits is None or self.failure:
            return self.ending
        return np.frombuffer(bits, np.uint8, count=len(self.ending))

    def _catch_up(self, token_ids: list[int], start: int) -> bool:
        """Take the matcher to the end of the answer. Return False if the grammar forbids it."""
        read, self._read = self._read, None  # if Ctrl-C lands in here, the next call starts over
        if read is None:
            self.matcher.reset()
            read = 0
        length = len(token_ids) - start
        kept = min(read, max(length - 1, 0))  # only the last token can differ from what was read
        if kept < read:  # drafts that were rejected
            self.matcher.rollback(read - kept)
        self._read = kept + self.matcher.try_consume_tokens(token_ids[start + kept :])
        return self._read == length

    def fork(self) -> Self:
        """Of a grammar that has not been used. Copying is far cheaper than compiling."""
        twin = copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin
