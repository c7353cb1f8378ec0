"""What a record in a file of prompts asks for, besides its prompt.

As in the server, a field of the API is honoured or refused. Unlike there, any other key is the
user's own, such as an id, and is handed back with the answer.
"""

import reprlib
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from ..common.checks import check_int
from ..common.settings import whole
from ..sampling_params import SamplingParams

SAMPLING = {field.name for field in fields(SamplingParams)}
HONOURED = SAMPLING | {"prompt", "messages"}
HONOURED |= {"max_completion_tokens", "top_logprobs", "chat_template_kwargs"}
HONOURED |= {"reasoning_effort"}
# Fields that OpenAI's API or vLLM's has or once had, besides those with listed neutral values.
UNSUPPORTED = {"audio", "max_output_tokens", "max_new_tokens", "web_search_options", "bad_words"}
UNSUPPORTED |= {"structured_outputs", "guided_json", "guided_regex", "guided_choice"}
UNSUPPORTED |= {"guided_grammar", "allowed_token_ids", "use_beam_search"}
UNSUPPORTED |= {"add_generation_prompt", "continue_final_message", "chat_template"}
UNSUPPORTED |= {"include_stop_str_in_output", "truncate_prompt_tokens", "add_special_tokens"}


def sampling_fields(record: dict[str, Any]) -> dict[str, Any]:
    """The record's own values for `SamplingParams`. A null means "not set"."""
    values = {name: whole(value) for name, value in record.items() if value is not None}
    others = {name: value for name, value in values.items() if name not in HONOURED}
    refuse_unsupported(others)
    refuse_misspelt(others)
    if "max_completion_tokens" in values:
        check_int("max_completion_tokens", values["max_completion_tokens"], 1)
        values["max_tokens"] = values["max_completion_tokens"]
    if values.get("logprobs") is True:  # the chat API's way to ask
        values["logprobs"] = values.get("top_logprobs", 0)
    elif values.get("top_logprobs"):
        raise ValueError("top_logprobs needs logprobs to be true")
    elif values.get("logprobs") is False:
        values["logprobs"] = None
    if isinstance(values.get("stop_token_ids"), list):
        values["stop_token_ids"] = list(map(whole, values["stop_token_ids"]))
    return {name: value for name, value in values.items() if name in SAMPLING}


def template_options(record: dict[str, Any]) -> dict[str, Any]:
    options = record.get("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise ValueError(f"chat_template_kwargs must be an object, got {reprlib.repr(options)}")
    if (effort := record.get("reasoning_effort")) == "none":
        options = {"enable_thinking": False} | options
    elif effort is not None:
        raise ValueError(f"reasoning_effort can only be 'none', got {reprlib.repr(effort)}")
    return options


def refuse_unsupported(others: dict[str, Any]) -> None:
    if others:
        from ..server.protocol import ChatRequest, CompletionRequest  # loads the web stack

        neutral = dict.fromkeys(UNSUPPORTED, list[Any]()) | ChatRequest.NEUTRAL
        neutral |= CompletionRequest.NEUTRAL
        for name, value in others.items():
            if name in neutral and value not in neutral[name]:
                raise ValueError(f"{name!r} is not supported, got {reprlib.repr(value)}")


def refuse_misspelt(others: dict[str, Any]) -> None:
    """Taken for a key of the user's own, "temprature" would leave a whole job at the default."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    settings = {plain(name): name for name in HONOURED - {"prompt", "messages"}}
    for name in others:
        if close := get_close_matches(plain(name), settings, n=1, cutoff=0.9):
            raise ValueError(
                f"{name!r} looks like {settings[close[0]]!r}: correct it, or if the key is your "
                "own, give it another name"
            )
