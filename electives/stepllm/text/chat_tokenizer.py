"""A tokenizer that knows its model's chat template, under the names that `transformers` uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .chat import ChatTemplate, Message
from .control_tokens import unmark
from .tokenizer import Tokenizer


class ChatTokenizer(Tokenizer):
    template: ChatTemplate

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = super().load(folder)
        tokenizer.template = ChatTemplate(folder, tokenizer.named_tokens)
        return tokenizer

    @property
    def eos_token(self) -> str | None:
        return self.named_tokens.get("eos_token")

    @property
    def eos_token_id(self) -> int | None:
        return min(self.eos_token_ids, default=None)

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        variables["add_generation_prompt"] = add_generation_prompt
        text = self.template.render(conversation, variables)
        return self.encode(text, add_special_tokens=False) if tokenize else unmark(text)
