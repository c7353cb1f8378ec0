"""An assistant's message in its parts: reasoning, content and tool calls.

A whole answer goes through the same splitters as a stream, only in one piece.
"""

import secrets
from collections.abc import Collection

from ..text.markup import Markup
from ..text.tool_calls import Call, CallSplitter
from .job import Delta
from .sse import Json


class MessageReader:
    """Reads one answer."""

    def __init__(self, markup: Markup, tools: Collection[str], parallel: bool) -> None:
        self.thoughts, begun = markup.splitter()
        self.calls = CallSplitter(tools) if tools else None
        if self.calls:
            self.calls.begin(begun)
        self.parallel = parallel
        self.num_calls = 0

    def read(self, delta: Delta) -> tuple[Json, str | None]:
        """The fields that the message has gained, and its finish reason."""
        text, last = delta.text, delta.finish_reason is not None
        reasoning, text = self.thoughts.feed(text, last) if self.thoughts else ("", text)
        text, calls = self.calls.feed(text, last) if self.calls else (text, [])
        if not self.parallel:
            calls = [] if self.num_calls else calls[:1]
        parts = {
            "reasoning": reasoning,
            "content": text,
            "tool_calls": list(map(self._entry, calls)),
        }
        gained = {name: part for name, part in parts.items() if part}
        if not self.calls or (last and not self.num_calls):  # only calls can stand for content
            gained["content"] = text
        called = self.num_calls and delta.finish_reason == "stop"
        return gained, "tool_calls" if called else delta.finish_reason

    def _entry(self, call: Call) -> Json:
        self.num_calls += 1
        return {
            "index": self.num_calls - 1,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
