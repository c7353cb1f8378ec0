"""Text to token ids and back, for any model.

Every model family normalises and splits text by its own rules before it applies its BPE merges.
`tokenizer.json` describes those rules, and Hugging Face's `tokenizers` library carries them out.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import tokenizers

from ..common.checks import check_text
from ..common.files import refuse_lfs_pointer
from .tokenizer_config import configure


class Tokenizer:
    """A folder with no `tokenizer.json` still runs on token ids, and its texts are empty."""

    def __init__(self, library: "tokenizers.Tokenizer | None", named: dict[str, str]) -> None:
        self.library = library
        self.named_tokens = named  # "eos_token" and the like -> its text
        ids = library.get_vocab().values() if library else []
        self.vocab_size: int = max(ids, default=-1) + 1
        eos = library.token_to_id(named.get("eos_token", "")) if library else None
        self.eos_token_ids: frozenset[int] = frozenset([] if eos is None else [eos])
        added = library.get_added_tokens_decoder() if library else {}
        self.special_texts = {i: str(token) for i, token in added.items() if token.special}

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        if not path.is_file():
            return cls(None, {})
        refuse_lfs_pointer(path)
        try:
            library = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} is damaged: {error}") from None
        library.no_truncation()  # some files ask for these, left over from training
        library.no_padding()
        try:
            return cls(*configure(library, folder))
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"a token in the tokenizer_config.json, special_tokens_map.json or "
                f"added_tokens.json of {folder} is malformed: {error!r}"
            ) from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of the text's tokens, after a beginning-of-sequence token (BOS) if any."""
        if self.library is None:
            raise ValueError("this model has no tokenizer.json: give the prompt as token ids")
        check_text("text", text)
        # The batch call lets other threads run meanwhile, which the single one does not.
        (encoding,) = self.library.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of the ids. Unknown ids are skipped, and a broken character becomes U+FFFD."""
        known = [token_id for token_id in token_ids if 0 <= token_id < self.vocab_size]
        return str(self.library.decode(known, skip_special_tokens)) if self.library else ""
