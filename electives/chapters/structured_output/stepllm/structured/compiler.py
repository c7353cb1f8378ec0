"""From what a request asks for to its constraint. Clients send the same schema again and again."""

import json
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ..sampling_params import StructuredOutputsParams
from ..text.spelling import Spelling
from .choice import Choice
from .constraint import Constraint, FormatError, Vocabulary, check_size
from .schema import json_rule

if TYPE_CHECKING:  # `llguidance` is imported when it is first needed
    from .grammar import Tokens

MAX_CHOICES = 1024
GRAMMARS_KEPT = 32
MALFORMED = ValueError, TypeError, AttributeError, OverflowError, RecursionError  # a schema can be


class Compiler:
    """Any thread may call it, and the engine's need not wait meanwhile."""

    def __init__(self, spelling: Spelling, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.spelling, self.vocab_size, self.eos_token_ids = spelling, vocab_size, eos_token_ids
        self._compile_once = lru_cache(GRAMMARS_KEPT)(self._compile)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = Vocabulary(self.spelling, self.vocab_size, self.eos_token_ids)
        if not (vocabulary.ids_of and vocabulary.eos_token_ids):
            raise FormatError("the model needs a tokenizer.json and an end-of-sequence token")
        return vocabulary

    @cached_property
    def tokens(self) -> "Tokens":
        from .grammar import Tokens

        return Tokens(self.vocabulary)

    def constraint(self, wanted: StructuredOutputsParams) -> Constraint:
        """What it returns is shared: give each answer a `fork`."""
        try:
            if wanted.choice is None:
                return self._compile_once(source_of(wanted))
            check_size("choices", len(wanted.choice), MAX_CHOICES)
            check_size("characters", sum(map(len, wanted.choice)))
            return Choice(wanted.choice, self.vocabulary)
        except MALFORMED as error:
            raise FormatError(f"this format cannot be enforced: {error}") from None

    def _compile(self, source: str) -> Constraint:
        from .grammar import Grammar

        return Grammar(source, self.vocabulary, self.tokens)


def source_of(wanted: StructuredOutputsParams) -> str:
    """A schema or a regular expression becomes a grammar of one rule."""
    from .grammar import regex_rule

    check_size("characters", len(wanted.grammar or wanted.regex or ""))
    if wanted.grammar is not None:
        return wanted.grammar
    if wanted.regex is not None:
        return f"start: {regex_rule(wanted.regex)}"
    schema: Any = {"type": "object"} if wanted.json_object else wanted.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise FormatError("a JSON schema must be an object")
    return f"start: {json_rule(schema)}"
