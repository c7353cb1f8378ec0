"""A flight recorder: a frame after every step of the latest busy stretch, for the page to replay.

It is always on, so it must cost little. A step pays to copy the queues, and never walks the pool.
Whatever can be worked out from those copies is left until somebody asks to see them.
"""

import json
from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

from ..engine import Engine
from ..scheduling.plan import Chunk, Plan
from ..scheduling.request import Request
from ..scheduling.stats import StepTrace
from .metrics import MAX_WAITING_SHOWN, describe, identify
from .page import Frame, beyond_snapshot, live_frame
from .tallies import Tallies

MAX_BYTES = 16 * 2**20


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


class Recorder:
    """On the engine's thread only."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tape = Tape(MAX_BYTES)
        self.tallies = Tallies()
        self._events: list[dict[str, Any]] = []  # since the last frame
        self._started: set[Request] = set()  # admitted, and since neither preempted nor ended
        self._paused: dict[Request, bool] = {}  # preempted, and whether swapped out
        self._forks: dict[Request, list[Request]] = {}  # that still wait for their prompt

    def arriving(self, request: Request) -> None:
        if not self.engine.has_unfinished_requests():  # a new stretch begins
            self.tape, self.engine.last_step = Tape(MAX_BYTES), None
        if request.forks:
            self._forks[request] = request.forks
        self._note("arrived", request, prompt_tokens=len(request.prompt_token_ids))

    def aborted(self, samples: list[Request]) -> None:
        for request in samples:
            if request.finish_reason is None:
                self._ended(request)
        if samples and not self.engine.has_unfinished_requests():  # no step will follow
            self._record([])

    def stepped(self) -> None:
        last_step, self.engine.last_step = self.engine.last_step, None
        if last_step:
            plan, step = last_step
            self._note_decisions(plan, step)
            self._note_outcomes(plan)
            self._record([computed(chunk, step) for chunk in plan.chunks])

    def _note_decisions(self, plan: Plan, step: StepTrace) -> None:
        # With overlap, a plan may evict a request that has ended since.
        for request in [r for r in plan.preempted if r in self._started]:
            self._started.remove(request)
            self._paused[request] = swapped = request.name in step.swapped_out
            self._note("preempted", request, swapped=swapped)
        if plan.moves.copy:
            self._note_copies(plan)
        for chunk in plan.chunks:
            request = chunk.request
            if request in self._paused:
                swapped = self._paused.pop(request)
                cached = 0 if swapped else chunk.start
                self._note("resumed", request, swapped=swapped, cached_tokens=cached)
            elif request not in self._started:
                self._note("admitted", request, cached_tokens=chunk.start)
            self._started.add(request)

    def _note_copies(self, plan: Plan) -> None:
        """A copy is the block that its owner's chunk begins in. One that has ended has no table."""
        owners = {}
        for chunk in plan.chunks:
            index = chunk.start // self.engine.config.block_size
            if index < len(chunk.request.blocks):
                owners[chunk.request.blocks[index]] = identify(chunk.request)
        for source, target in plan.moves.copy:
            owner = owners.get(target, {"id": None, "index": None})
            self._events.append({"kind": "copied", **owner, "source": source, "target": target})

    def _note_outcomes(self, plan: Plan) -> None:
        for request in (chunk.request for chunk in plan.chunks):
            for child in [] if request.forks else self._forks.pop(request, []):
                if child.blocks:  # one that found no slot waits, and is admitted like any other
                    self._started.add(child)
                    self._note("forked", child)
                elif child.finish_reason:
                    self._ended(child)
            if request.finish_reason:
                self._ended(request)

    def _ended(self, request: Request) -> None:
        self._started.discard(request)
        self._paused.pop(request, None)
        self._forks.pop(request, None)
        self._note("ended", request, reason=request.finish_reason or "abort")

    def _note(self, kind: str, request: Request, **details: Any) -> None:
        self._events.append({"kind": kind, **identify(request), **details})
        self.tallies.count(self._events[-1])

    def _record(self, batch: list[dict[str, Any]]) -> None:
        """As `snapshot`, but for the shared blocks: to find those, it walks all that are in use."""
        scheduler, stats = self.engine.scheduler, self.engine.stats
        frame = beyond_snapshot(self.engine) | {
            "block_size": scheduler.kv.block_size,
            "num_blocks": scheduler.kv.pool.num_blocks,
            "used_blocks": len(scheduler.kv.pool.ref_counts),
            "running": list(map(describe, scheduler.running)),
            "waiting": list(map(describe, islice(scheduler.waiting, MAX_WAITING_SHOWN))),
            "num_waiting": len(scheduler.waiting),
            "generated_tokens": stats.generated_tokens,
            "cached_tokens": stats.cached_tokens,
            "preemptions": stats.preemptions,
            "batch": batch,
            "events": self._events,
        }
        self._events = []
        self.tape.add(frame, size_of(frame))

    def live(self) -> Frame:
        return live_frame(self.engine) | {"tallies": self.tallies.copy()}

    def copy(self) -> tuple[list[Frame], int]:
        """The frames and how many were dropped. A frame never changes, so any thread may read."""
        return [frame for frame, _ in self.tape.entries], self.tape.dropped


def computed(chunk: Chunk, step: StepTrace) -> dict[str, Any]:
    name, entry = chunk.request.name, identify(chunk.request)
    entry["tokens"], entry["generated"] = len(chunk.token_ids), step.generated.get(name, 0)
    entry["drafts"], entry["accepted"] = chunk.num_drafts, step.accepted.get(name, 0)
    return entry


def size_of(frame: Frame) -> int:
    """In bytes, a little too many: a pointer for each block of a table, a dict for each row."""
    rows = sum(len(frame[name]) for name in ("running", "waiting", "batch", "events"))
    return 2000 + 400 * rows + 8 * sum(len(request["blocks"]) for request in frame["running"])


def shared_blocks(tables: Iterable[list[int]]) -> dict[int, int]:
    """Each block that is in several of the block tables, and in how many."""
    users = Counter(block for table in tables for block in table)
    return {block: count for block, count in users.items() if count > 1}


def play_back(frames: list[Frame], dropped: int) -> str:
    """As JSON, a frame at a time: one long call of `dumps` would hold up the engine's thread."""
    texts = []
    for frame in frames:
        shared = shared_blocks(request["blocks"] for request in frame["running"])
        texts.append(json.dumps(frame | {"shared_blocks": shared}, separators=(",", ":")))
    return f'{{"dropped":{dropped},"frames":[{",".join(texts)}]}}'
