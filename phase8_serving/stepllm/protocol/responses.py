"""From deltas to OpenAI's JSON. A whole answer is its deltas joined, so the two cannot differ."""

import secrets
import time

from ..scheduling.request import Request
from .requests import Body, ChatRequest
from .sse import DONE, Delta, Json, chat_chunk, event


class Writer:
    """Writes one response, of either endpoint."""

    def __init__(self, body: Body, model: str) -> None:
        self.body = body
        self.chat = isinstance(body, ChatRequest)
        self.id = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        kind = chat_kind if self.chat else "text_completion"
        self.head: Json = {"id": self.id, "object": kind, "created": int(time.time())}
        self.head["model"] = model
        if body.stream_options.include_usage:
            self.head["usage"] = None  # until the last chunk
        self.requests: list[Request] = []  # once they have been admitted
        self.completion_tokens = 0  # that have been written

    def chunk(self, delta: Delta) -> str:
        self.completion_tokens += len(delta.token_ids)
        if self.chat:
            return chat_chunk(self.head, delta)
        return event(self.head | {"choices": [self._choice(delta)]})

    def ending(self) -> str:
        if self.body.stream_options.include_usage:
            return event(self.head | {"choices": [], "usage": self._usage()}) + DONE
        return DONE

    def whole(self, deltas: list[Delta]) -> Json:
        answers: list[list[Delta]] = [[] for _ in range(len(self.requests) * self.body.n)]
        for delta in deltas:
            self.completion_tokens += len(delta.token_ids)
            answers[delta.index].append(delta)
        choices = [self._choice(join(answer)) for answer in answers]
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

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.index}
        if self.chat:
            choice["message"] = {"role": "assistant", "content": delta.text, "refusal": None}
        else:
            choice["text"] = delta.text
        return choice | {"finish_reason": delta.finish_reason}


def join(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        finish_reason=deltas[-1].finish_reason,
    )
