"""From the engine's answers to OpenAI's JSON."""

import secrets
import time
from typing import Any

from ..outputs import CompletionOutput
from ..scheduling.request import Request
from .requests import Body, ChatRequest

Json = dict[str, Any]


class Writer:
    """Writes one response, of either endpoint."""

    def __init__(self, body: Body, model: str) -> None:
        self.body = body
        self.chat = isinstance(body, ChatRequest)
        self.id = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        kind = "chat.completion" if self.chat else "text_completion"
        self.head: Json = {"id": self.id, "object": kind, "created": int(time.time())}
        self.head["model"] = model
        self.requests: list[Request] = []  # once they have been admitted
        self.completion_tokens = 0  # that have been written

    def whole(self, answers: list[CompletionOutput]) -> Json:
        self.completion_tokens = sum(len(answer.token_ids) for answer in answers)
        choices = [self._choice(answer) for answer in answers]
        return self.head | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        cached = sum(request.num_cached_tokens for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _choice(self, answer: CompletionOutput) -> Json:
        choice: Json = {"index": answer.index}
        if self.chat:
            choice["message"] = {"role": "assistant", "content": answer.text, "refusal": None}
        else:
            choice["text"] = answer.text
        return choice | {"finish_reason": answer.finish_reason}
