"""The forms that a prompt may have: text or token ids, bare or in a dictionary."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.checks import check_choice, check_text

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
