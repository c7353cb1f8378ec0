"""For a model that sets `sanitize_control_tokens`: a user's "<|im_end|>" is text, and ends no turn.

We put marks around such a token before the template sees it, and spell out what is between them
when the prompt is encoded. A mark is a lone surrogate, which no text holds.
"""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers as tk

START, END = "\udbfe", "\udbff"
MARKS = re.compile(f"{START}([^{START}{END}]*){END}|[{START}{END}]")  # a template may part the two


def control_tokens(library: "tk.Tokenizer", listed: list[str] | None, source: str) -> list[str]:
    """The special tokens, and those that the model lists or else that its template writes."""
    added = library.get_added_tokens_decoder().values()
    if listed is None:
        listed = [str(token) for token in added if str(token) in source and str(token).strip()]
    chosen = [str(token) for token in added if token.special or str(token) in listed]
    return sorted(chosen, key=len, reverse=True)


def mark(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: mark(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mark(item, tokens) for item in value]
    return tokens.sub(rf"{START}\g<0>{END}", value) if isinstance(value, str) else value


def unmark(text: str) -> str:
    return MARKS.sub(r"\1", text)


def encode_marked(library: "tk.Tokenizer", text: str) -> list[int]:
    plain = tk.Tokenizer(library.model)  # it knows no added token
    plain.normalizer, plain.pre_tokenizer = library.normalizer, library.pre_tokenizer
    first, *pieces = MARKS.split(text)
    token_ids, newline = (library.encode(t, add_special_tokens=False).ids for t in (first, "\n"))
    for place, piece in enumerate(pieces):
        # Behind a newline, since some tokenizers put a space at the start of a text.
        encode = (library if place % 2 else plain).encode
        behind, alone = (
            encode(s + (piece or ""), add_special_tokens=False).ids for s in ("\n", "")
        )
        token_ids += behind[len(newline) :] if behind[: len(newline)] == newline else alone
        if not place % 2 and piece and library.token_to_id(piece) in alone:
            raise ValueError(f"sanitize_control_tokens: {piece!r} cannot be spelled out")
    return list(token_ids)
