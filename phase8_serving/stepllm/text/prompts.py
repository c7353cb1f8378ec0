"""A prompt is text or token ids. Either way it is checked before the engine takes it."""

import reprlib
from collections.abc import Sequence

from ..common.checks import check_int
from .tokenizer import Tokenizer

Prompt = str | Sequence[int]


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    if not isinstance(token_ids, list | tuple | range):
        raise ValueError(f"a prompt is text or a list of token ids, got {reprlib.repr(prompt)}")
    if not token_ids:
        raise ValueError("the prompt is empty: it needs at least 1 token")
    for token_id in token_ids:
        check_int("a token id", token_id, 0, vocab_size - 1)
    return [int(token_id) for token_id in token_ids]


def check_room(prompt_length: int, limit_name: str, limit: int) -> None:
    if prompt_length >= limit:
        raise ValueError(
            f"a prompt of {prompt_length} tokens leaves no room for an answer: "
            f"{limit_name} is {limit}"
        )
