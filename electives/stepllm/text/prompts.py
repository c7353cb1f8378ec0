"""A prompt is text or token ids, bare or in a dictionary. It is checked before it is queued."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.checks import check_choice, check_int, check_text
from .tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]  # {"prompt": ...} or {"prompt_token_ids": ...}


def plain(value: Any) -> Any:
    """NumPy's arrays, PyTorch's tensors and their like, as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def unwrap(prompt: Prompt) -> tuple[str | None, Prompt]:
    """The prompt's text if it has any, and what to encode."""
    if isinstance(prompt, Mapping):
        return read_dictionary({key: value for key, value in prompt.items() if key != "cache_salt"})
    return prompt if isinstance(prompt, str) else None, prompt


def read_dictionary(prompt: Mapping[str, Any]) -> tuple[str | None, Prompt]:
    """Its text, and what to encode. If it has both text and ids, the ids count."""
    for key in prompt:
        check_choice("a prompt's key", key, "prompt", "prompt_token_ids")
    text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if text is not None or token_ids is None:
        check_text("'prompt'", text)
    if token_ids is None:
        return text, str(text)
    if isinstance(token_ids, str):
        raise ValueError(f"'prompt_token_ids' must be a list, got {reprlib.repr(token_ids)}")
    return text, token_ids


def salt_of(prompt: Prompt) -> str | None:
    salt: str | None = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is not None:
        check_text("'cache_salt'", salt)
    return salt


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else plain(prompt)
    if not is_list(token_ids):
        raise ValueError(f"a prompt is text or a list of token ids, got {reprlib.repr(prompt)}")
    if not token_ids:
        raise ValueError("the prompt is empty: it needs at least 1 token")
    for token_id in token_ids:
        check_int("a token id", plain(token_id), 0, vocab_size - 1)
    return [int(token_id) for token_id in token_ids]


def check_room(prompt_length: int, limit_name: str, limit: int) -> None:
    if prompt_length >= limit:
        raise ValueError(
            f"a prompt of {prompt_length} tokens leaves no room for an answer: "
            f"{limit_name} is {limit}"
        )
