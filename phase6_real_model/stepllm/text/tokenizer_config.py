"""The files beside `tokenizer.json`, which name the tokens that have a role.

They can also add tokens, or name a class of `transformers` that splits text by rules of its own.
A model that depends on that would get the wrong ids from us, so it is refused.
"""

from pathlib import Path
from typing import Any

import tokenizers as tk

from ..common.checks import check_choice
from ..common.files import read_json


def configure(library: "tk.Tokenizer", folder: Path) -> tuple["tk.Tokenizer", dict[str, str]]:
    """The tokenizer to use, and the text of its "eos_token" and the like."""
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # an older config, which does not say it all
        config |= read_json(folder / "special_tokens_map.json")
    roles = [
        key for key in config if key.endswith("_token") and isinstance(config[key], str | dict)
    ]
    named = {role: content(config[role]) for role in roles}
    wanted = [*named.values(), *read_json(folder / "added_tokens.json")]
    for key in "added_tokens_decoder", "additional_special_tokens", "extra_special_tokens":
        tokens = config.get(key) or []
        wanted += map(content, tokens.values() if isinstance(tokens, dict) else tokens)
    if missing := set(wanted) - set(map(str, library.get_added_tokens_decoder().values())):
        raise ValueError(f"{folder}: adding {min(missing)!r} to tokenizer.json is not supported")
    for key in "add_prefix_space", "split_special_tokens", "sanitize_control_tokens":
        check_choice(f"{key} in {folder}", config.get(key), False, None)
    kind = str(config.get("tokenizer_class") or "TokenizersBackend").removesuffix("Fast")
    known = "TokenizersBackend", "PreTrainedTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer"
    check_choice(f"tokenizer_class in {folder}", kind, *known)
    if kind == "GPT2Tokenizer":  # as in SmolLM2, whose words `transformers` splits as GPT-2's
        library.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return library, named


def content(token: Any) -> str:
    """A token is written as its text, or as an object that holds it."""
    return token if isinstance(token, str) else str(token["content"])
