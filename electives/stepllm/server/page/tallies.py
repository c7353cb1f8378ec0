"""What has befallen each answer, added up, for a page that looks too seldom to see it happen."""

from collections import deque
from typing import Any

MAX_ENDED = 256

Tally = dict[str, Any]


class Tallies:
    """Of the unfinished answers and the latest to end. One with nothing to tell has none."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int], Tally] = {}
        self._ended: deque[Tally] = deque(maxlen=MAX_ENDED)

    def count(self, event: dict[str, Any]) -> None:
        key = event["id"], event["index"]
        preempted, cached = event["kind"] == "preempted", event.get("cached_tokens", 0)
        if preempted or cached:
            blank = {"id": key[0], "index": key[1], "preemptions": 0, "cached_tokens": 0}
            tally = self._open.setdefault(key, blank)
            tally["preemptions"] += preempted
            tally["cached_tokens"] += cached
        elif event["kind"] == "ended" and key in self._open:
            self._ended.append(self._open.pop(key))

    def copy(self) -> list[Tally]:
        return [dict(tally) for tally in (*self._ended, *self._open.values())]
