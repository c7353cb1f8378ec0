"""An assistant's message in its parts: reasoning and content.

A whole answer goes through the same splitter as a stream, only in one piece.
"""

from ..text.markup import Markup
from .job import Delta
from .sse import Json


class MessageReader:
    """Reads one answer."""

    def __init__(self, markup: Markup) -> None:
        self.thoughts, _ = markup.splitter()

    def read(self, delta: Delta) -> tuple[Json, str | None]:
        """The fields that the message has gained, and its finish reason."""
        text, last = delta.text, delta.finish_reason is not None
        reasoning, text = self.thoughts.feed(text, last) if self.thoughts else ("", text)
        gained = {"reasoning": reasoning} if reasoning else {}
        return gained | {"content": text}, delta.finish_reason
