"""From deltas to OpenAI's JSON. A whole answer is its deltas joined, so the two cannot differ."""

import secrets
import time
from collections import defaultdict
from dataclasses import replace

from ..scheduling.request import Request
from ..text.spelling import Spelling
from .logprobs import Offset, chat_logprobs, completion_logprobs
from .requests import Body, ChatRequest
from .sse import DONE, Delta, Json, chat_chunk, event


class Writer:
    """Writes one response, of either endpoint."""

    def __init__(self, body: Body, model: str, spelling: Spelling) -> None:
        self.body = body
        self.spelling = spelling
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
        self._offsets: defaultdict[int, Offset] = defaultdict(Offset)

    def chunk(self, delta: Delta) -> str:
        if self.chat and delta.first and delta.logprobs:
            # OpenAI's SDK would count the logprobs of an answer's first chunk twice.
            opening = Delta(delta.index, "", [], first=True)
            return self.chunk(opening) + self.chunk(replace(delta, first=False))
        self.completion_tokens += len(delta.token_ids)
        if self.chat:
            return chat_chunk(self.head, delta, self._logprobs(delta))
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
        return choice | {"logprobs": self._logprobs(delta), "finish_reason": delta.finish_reason}

    def _logprobs(self, delta: Delta) -> Json | None:
        if isinstance(self.body, ChatRequest) and self.body.logprobs:
            return chat_logprobs(delta, self.spelling, self.body.top_logprobs)
        if not delta.logprobs:
            return None
        return completion_logprobs(delta, self.spelling, self._offsets[delta.index])


def join(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs or []],
        finish_reason=deltas[-1].finish_reason,
    )
