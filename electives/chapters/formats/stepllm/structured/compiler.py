"""From what a request asks for to its constraint. Clients send the same schema again and again."""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ..sampling_params import StructuredOutputsParams
from ..text.spelling import Spelling
from .choice import Choice
from .constraint import Constraint, FormatError, Vocabulary, check_size
from .gbnf import IS_GBNF, gbnf_to_lark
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
        self._kept = WeakValueDictionary[str, Constraint]()  # for as long as that cache holds them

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

    def must_compile(self, wanted: StructuredOutputsParams) -> bool:
        """If not, `constraint` answers or refuses at once."""
        with suppress(*MALFORMED):
            return wanted.choice is None and source_of(wanted) not in self._kept
        return False

    def _compile(self, source: str) -> Constraint:
        from .grammar import Grammar

        self._kept[source] = grammar = Grammar(source, self.vocabulary, self.tokens)
        return grammar


def source_of(wanted: StructuredOutputsParams) -> str:
    """A schema or a regular expression becomes a grammar of one rule."""
    from .grammar import regex_rule

    check_size("characters", len(wanted.grammar or wanted.regex or ""))
    if wanted.grammar is not None:
        return gbnf_to_lark(wanted.grammar) if IS_GBNF.search(wanted.grammar) else wanted.grammar
    if wanted.regex is not None:
        return f"start: {regex_rule(wanted.regex)}"
    schema: Any = {"type": "object"} if wanted.json_object else wanted.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise FormatError("a JSON schema must be an object")
    return f"start: {json_rule(schema)}"
