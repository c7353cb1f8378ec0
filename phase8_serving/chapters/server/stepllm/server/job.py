"""One HTTP request's mailbox: the engine's thread fills it, and the event loop empties it.

The engine never waits for a reader.
"""

import asyncio
from collections import deque

from ..outputs import CompletionOutput
from ..protocol import ApiError


class Job:
    def __init__(self, num_answers: int) -> None:
        self.num_answers = num_answers  # the first prompt's n samples, then the second's, and so on
        self.request_ids: list[str] = []
        self.mailbox: deque[CompletionOutput] = deque()  # append is safe across threads
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def wake(self, error: ApiError | None = None) -> None:
        """Send the reader to the mailbox, or end the job with an error. On the event loop only."""
        self._error = self._error or error
        self._news.set()

    async def read(self) -> list[CompletionOutput]:
        """Wait until every answer has ended, and return them in order."""
        while len(self.mailbox) < self.num_answers:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
        return sorted(self.mailbox, key=lambda answer: answer.index)
