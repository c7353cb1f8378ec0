"""A flight recorder: a frame after every step of the latest busy stretch, for the page to replay.

It is always on, so it must cost little. A step pays to copy the queues, and never walks the pool.
Whatever can be worked out from those copies is left until somebody asks to see them.
"""

import json
from collections import deque
from typing import Any

from ...engine import Engine
from ...protocol.sse import Json
from ...scheduling.plan import Chunk
from ...scheduling.request import Request
from ...scheduling.stats import StepTrace
from ..metrics import identify, with_shared_blocks
from . import Frame, live_frame

MAX_BYTES = 16 * 2**20
MAX_ENDED = 256


class Tape:
    """The newest frames that fit. Their sizes differ a thousandfold, so a count would not do."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.entries: deque[tuple[Frame, int]] = deque()  # each with its bytes, oldest first
        self.num_bytes = 0
        self.dropped = 0

    def add(self, frame: Frame, num_bytes: int) -> None:
        """Append a frame, and drop the oldest until the rest fit. The newest always stays."""
        self.entries.append((frame, num_bytes))
        self.num_bytes += num_bytes
        while self.num_bytes > self.max_bytes and len(self.entries) > 1:
            self.num_bytes -= self.entries.popleft()[1]
            self.dropped += 1


class Tallies:
    """What has befallen each answer, added up, for a page that looks too seldom to see it happen.

    Of the unfinished answers and the latest to end. One with nothing to tell has none.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[str, int], Json] = {}
        self._ended: deque[Json] = deque(maxlen=MAX_ENDED)

    def count(self, event: Json) -> None:
        key = event["id"], event["index"]
        preempted, cached = event["kind"] == "preempted", event.get("cached_tokens", 0)
        if preempted or cached:
            blank = {"id": key[0], "index": key[1], "preemptions": 0, "cached_tokens": 0}
            tally = self._open.setdefault(key, blank)
            tally["preemptions"] += preempted
            tally["cached_tokens"] += cached
        elif event["kind"] == "ended" and key in self._open:
            self._ended.append(self._open.pop(key))

    def copy(self) -> list[Json]:
        return [dict(tally) for tally in (*self._ended, *self._open.values())]


class Recorder:
    """On the engine's thread only."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tape = Tape(MAX_BYTES)
        self.tallies = Tallies()
        self._events: list[Json] = []  # since the last frame

    def arriving(self, request: Request) -> None:
        if not self.engine.has_unfinished_requests():  # a new stretch begins
            self.tape, self.engine.tracer.latest = Tape(MAX_BYTES), None
            self.engine.scheduler.events.clear()  # of whoever used the engine meanwhile
        self._note("arrived", request, prompt_tokens=len(request.prompt_token_ids))

    def aborted(self) -> None:
        self._take_events()
        if self._events and not self.engine.has_unfinished_requests():  # no step will follow
            self.record([])

    def stepped(self) -> None:
        latest, self.engine.tracer.latest = self.engine.tracer.latest, None
        if latest:
            plan, step = latest
            self._take_events()
            self.record([computed(chunk, step) for chunk in plan.chunks])

    def _take_events(self) -> None:
        for kind, request, details in self.engine.scheduler.events:
            ending = {"reason": request.finish_reason or "abort"} if kind == "ended" else {}
            self._note(kind, request, **details, **ending)
        self.engine.scheduler.events.clear()

    def _note(self, kind: str, request: Request, **details: Any) -> None:
        self._events.append({"kind": kind, **identify(request), **details})
        self.tallies.count(self._events[-1])

    def record(self, batch: list[Json]) -> None:
        frame = live_frame(self.engine) | {"batch": batch, "events": self._events}
        self._events = []
        self.tape.add(frame, size_of(frame))

    def live(self) -> Frame:
        return live_frame(self.engine) | {"tallies": self.tallies.copy()}

    def copy(self) -> tuple[list[Frame], int]:
        """The frames and how many were dropped. A frame never changes, so any thread may read."""
        return [frame for frame, _ in self.tape.entries], self.tape.dropped


def computed(chunk: Chunk, step: StepTrace) -> Json:
    name, entry = chunk.request.name, identify(chunk.request)
    entry["tokens"], entry["generated"] = len(chunk.token_ids), step.generated.get(name, 0)
    entry["drafts"], entry["accepted"] = chunk.num_drafts, step.accepted.get(name, 0)
    return entry


def size_of(frame: Frame) -> int:
    """In bytes, a little too many: a pointer for each block of a table, a dict for each row."""
    rows = sum(len(frame[name]) for name in ("running", "waiting", "batch", "events"))
    return 2000 + 400 * rows + 8 * sum(len(request["blocks"]) for request in frame["running"])


def play_back(frames: list[Frame], dropped: int) -> str:
    """As JSON, a frame at a time: one long call of `dumps` would hold up the engine's thread."""
    texts = [json.dumps(with_shared_blocks(frame), separators=(",", ":")) for frame in frames]
    return f'{{"dropped":{dropped},"frames":[{",".join(texts)}]}}'
