"""An engine loop with no model, no thread and no clock. It fails where a real one would hang."""

import itertools
import sys
from queue import Empty, SimpleQueue
from types import SimpleNamespace

import pytest

from ...stepllm.server.engine_loop import IDLE_SECONDS, EngineLoop

MAX_LINES = 20_000  # a right answer runs some hundreds


class Lock:
    def __init__(self, loop):
        self.loop, self.depth = loop, 0

    def acquire(self, blocking=True, timeout=-1):
        self.depth += 1
        return True

    def release(self):
        self.depth -= 1
        if not self.depth and self.loop._owners and self.loop._running:
            self.loop.lock_faults.append("let go before the work had run out")

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *_):
        self.release()


class Inbox(SimpleQueue):
    """A wait takes no time, and ends with the next of the loop's `arrivals`."""

    loop = None

    def get(self, block=True, timeout=None):
        if self.empty() and block and timeout != 0:
            if timeout != IDLE_SECONDS:
                pytest.fail(f"it waits on an empty inbox with a timeout of {timeout}")
            if not self.loop.arrivals:
                pytest.fail(f"it still waits after the last order. So far: {self.loop.log}")
            if self.loop.engine.lock.depth:
                self.loop.lock_faults.append("held while idle")
            self.loop.log.append("wait")
            self.loop.send(self.loop.arrivals.pop(0))
        if self.empty():
            raise Empty
        return super().get()


class Loop(EngineLoop):
    """Orders are words: "add3" adds a request of three steps, "drop" aborts all,
    "stop" stops, and any other does nothing. `log` has each order, step and wait.
    """

    def __init__(self, arrivals, during_step):
        self._owners = {}
        engine = SimpleNamespace(
            closed=False,
            has_unfinished_requests=lambda: bool(self._owners),
            lock=Lock(self),
        )
        super().__init__(engine)
        self._inbox = Inbox()
        self._inbox.loop = self
        self.arrivals, self.during_step = list(arrivals), during_step
        self.log, self.lock_faults = [], []

    def send(self, words):
        for word in words.split():
            if word == "stop":
                self.stop()
            else:
                self._inbox.put(lambda word=word: self.obey(word))

    def obey(self, word):
        self.log.append(word)
        if not self.engine.lock.depth:
            self.lock_faults.append(f"not held for {word}")
        if word.startswith("add"):
            self._owners[len(self.log)] = int(word[3:])
        elif word == "drop":
            self._owners = {}

    def _step(self):
        self.obey("step")
        self._owners = {name: left - 1 for name, left in self._owners.items() if left > 1}
        self.send(self.during_step.get(self.log.count("step"), ""))


def run(*arrivals, during_step=None):
    """Each of `arrivals` comes during one wait, and `during_step[n]` during the nth step."""
    loop, lines, tracer = Loop(arrivals, during_step or {}), itertools.count(), sys.gettrace()

    def count_lines(frame, event, argument):
        if next(lines) > MAX_LINES:
            pytest.fail(f"it goes round without waiting or ending. It began: {loop.log[:20]}")
        return count_lines

    sys.settrace(count_lines)
    try:
        loop.run()
    finally:
        sys.settrace(tracer)
    return loop
