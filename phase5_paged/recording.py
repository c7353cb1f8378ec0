"""Record a run of the engine, to be stepped through.

A frame is the engine's books just after one step, as plain JSON. A notebook shows one frame as a
still picture, and the book puts a player for all of them in its place.
"""

from __future__ import annotations

import base64
import io
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

if TYPE_CHECKING:  # the lesson knows this package as plain `stepllm`
    from .stepllm import LLM, SamplingParams
    from .stepllm.engine import Engine
    from .stepllm.scheduling.request import Request

Json = dict[str, Any]


@dataclass
class Arrival:
    name: str
    prompt: str | list[int]
    params: SamplingParams
    after: int = 0  # it arrives after this many steps, or sooner if the engine falls idle


def record(llm: LLM, arrivals: list[Arrival]) -> list[Json]:
    """Run the requests to their end. Frame 0 is taken before the first step."""
    engine = llm.engine
    if not engine.config.trace or engine.trace or engine.requests:
        raise ValueError("recording needs a new LLM(trace=True)")
    recorder, due = Recorder(engine), deque(sorted(arrivals, key=lambda arrival: arrival.after))
    while due and due[0].after == 0:
        recorder.add(due.popleft())
    frames = [recorder.frame(batch=[], waiting_for=None)]
    while due or engine.requests:
        now = len(engine.trace) if engine.requests else due[0].after
        while due and due[0].after <= now:
            recorder.add(due.popleft())
        frames.append(recorder.step())
    return frames


class Recorder:
    """Works out the events from the trace, and from the requests before and after a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.requests: dict[str, Request] = {}  # every sample so far, by its name in the trace
        self.paused: dict[str, bool] = {}  # those that were preempted -> whether swapped out
        self.events: list[Json] = []  # since the last frame

    def note(self, kind: str, request: Request, **details: Any) -> None:
        self.events.append({"kind": kind, **identify(request), **details})

    def add(self, arrival: Arrival) -> None:
        self.engine.add_request(arrival.name, arrival.prompt, arrival.params)
        samples = self.engine.requests[arrival.name]
        self.requests |= {sample.name: sample for sample in samples}
        self.note("arrived", samples[0], prompt_tokens=len(samples[0].prompt_token_ids))

    def step(self) -> Json:
        scheduler, requests = self.engine.scheduler, self.requests
        was_waiting = list(scheduler.waiting)
        unfinished = [r for r in requests.values() if r.finish_reason is None]
        forks = {r.name: list(r.forks) for r in unfinished}
        self.engine.step()
        step, batch = self.engine.trace[-1], []

        for name in step.preempted:
            self.paused[name] = name in step.swapped_out
            self.note("preempted", requests[name], swapped=self.paused[name])
        for name, tokens in step.computed.items():
            generated = step.generated.get(name, 0)
            entry = identify(requests[name]) | {"tokens": tokens, "generated": generated}
            batch.append(entry)
            if requests[name] in was_waiting:
                self.note_start(requests[name], entry)
        for source, target in step.moves.copy:
            owner = next(name for name, table in step.block_tables.items() if target in table)
            self.note("copied", requests[owner], source=source, target=target)
        for request in unfinished:
            for child in forks[request.name]:
                if child in scheduler.running:
                    self.note("forked", child)
        for request in unfinished:
            if request.finish_reason is not None:
                blocks = step.block_tables.get(request.name, [])  # held until the step's end
                self.note("ended", request, reason=request.finish_reason, blocks=blocks)

        slots = sum(1 + len(forks[name]) for name in step.block_tables)
        return self.frame(batch, self.waiting_for(batch, slots))

    def note_start(self, request: Request, entry: Json) -> None:
        """Whatever lies before its first chunk came from the prefix cache, or from swap."""
        end = request.num_computed_tokens
        if entry["generated"]:  # then the chunk reached what was its last token
            end = len(request.token_ids) - entry["generated"]
        start = end - entry["tokens"]
        if request.name in self.paused:
            swapped = self.paused.pop(request.name)
            self.note("resumed", request, swapped=swapped, cached_tokens=0 if swapped else start)
        else:
            self.note("admitted", request, cached_tokens=start)

    def waiting_for(self, batch: list[Json], slots: int) -> str | None:
        """What the last step lacked for the first in line."""
        config = self.engine.config
        if not self.engine.scheduler.waiting:
            return None
        if self.engine.trace[-1].preempted:
            return "memory"
        if slots >= config.max_num_seqs:
            return "slot"
        spent = sum(entry["tokens"] for entry in batch)
        return "budget" if spent == config.max_num_batched_tokens else "memory"

    def frame(self, batch: list[Json], waiting_for: str | None) -> Json:
        scheduler, stats = self.engine.scheduler, self.engine.stats
        pool = scheduler.kv.pool
        named = {pool.find(name) for r in self.requests.values() for name in r.block_hashes}
        events, self.events = self.events, []
        return {
            "step": stats.forward_calls,
            "block_size": scheduler.kv.block_size,
            "num_blocks": pool.num_blocks,
            "used_blocks": len(pool.ref_counts),
            "shared_blocks": {str(block): n for block, n in pool.ref_counts.items() if n > 1},
            "findable_blocks": [block for block in pool.free if block in named],
            "running": [self.describe(request) for request in scheduler.running],
            "waiting": [self.describe(request) for request in scheduler.waiting],
            "num_waiting": len(scheduler.waiting),
            "waiting_for": waiting_for,
            "batch": batch,
            "events": events,
            "generated_tokens": stats.generated_tokens,
            "cached_tokens": stats.cached_tokens,
            "preemptions": stats.preemptions,
        }

    def describe(self, request: Request) -> Json:
        return identify(request) | {
            "prompt_tokens": len(request.prompt_token_ids),
            "output_tokens": len(request.output_token_ids),
            "computed_tokens": request.num_computed_tokens,
            "blocks": list(request.blocks),
            "swapped": bool(request.swap_blocks),
            "preempted": request.name in self.paused,
        }


def identify(request: Request) -> Json:
    return {"id": request.request_id, "index": request.index}


@dataclass
class Player:
    """Make this a cell's last line. Change `still` to see another step in a notebook."""

    frames: list[Json]
    still: int
    title: str  # what the still shows

    def _repr_mimebundle_(self, **_: Any) -> tuple[Json, Json]:
        frame, picture = self.frames[self.still], io.BytesIO()
        heading = f"After step {frame['step']} of {self.frames[-1]['step']}"
        draw(frame, colours(self.frames), f"{self.title}\n{heading}").savefig(picture, format="png")
        rows = [
            f"{name}: {', '.join(t for _, t in items) or 'none'}." for name, items in lists(frame)
        ]
        alt = " ".join([f"{self.title}.", f"{heading}.", *rows, f"{summary(frame)}."])
        data = {
            "image/png": base64.b64encode(picture.getvalue()).decode(),
            "application/vnd.stepllm.trace+json": {"version": 1, "frames": self.frames},
            "text/plain": alt,
        }
        return data, {"image/png": {"alt": alt}}


# The still picture.

COLUMNS = 12  # blocks in a row
STYLES: dict[str, Json] = {
    "held": {"facecolor": ("C0", 0.35), "edgecolor": "C0"},
    "shared": {"facecolor": "0.15"},
    "free, still findable": {
        "facecolor": "w",
        "edgecolor": "0.6",
        "hatch": "//",
        "linestyle": "--",
    },
    "free": {"facecolor": "0.92"},
}


def label(request: Json) -> str:
    return f"{request['id']}/{request['index']}" if request["index"] else str(request["id"])


def colours(frames: list[Json]) -> dict[str, str]:
    """In order of first appearance, as in the player."""
    seen = [label(r) for f in frames for r in f["events"] + f["running"] + f["waiting"]]
    return {name: f"C{number % 6}" for number, name in enumerate(dict.fromkeys(seen))}


def lists(frame: Json) -> list[tuple[str, list[tuple[str, str]]]]:
    """The queues and the batch: a heading, then a label and a few words for each request."""

    def queued(r: Json) -> tuple[str, str]:
        pause = " swapped out" if r["swapped"] else " paused" if r["preempted"] else ""
        return label(r), f"{label(r)}: {r['prompt_tokens']} + {r['output_tokens']}{pause}"

    why = f" (no {frame['waiting_for']} to spare in this step)" if frame["waiting_for"] else ""
    return [
        ("Running (prompt + answer tokens)", [queued(r) for r in frame["running"]]),
        (f"Waiting{why}", [queued(r) for r in frame["waiting"]]),
        (
            "Batch (tokens computed)",
            [(label(e), f"{label(e)}: {e['tokens']}") for e in frame["batch"]],
        ),
        ("Block tables", [(label(r), f"{label(r)}: {r['blocks']}") for r in frame["running"]]),
    ]


def summary(frame: Json) -> str:
    return (
        f"KV cache: {frame['used_blocks']} of {frame['num_blocks']} blocks in use, "
        f"{len(frame['shared_blocks'])} shared, {len(frame['findable_blocks'])} free but findable"
    )


def draw(frame: Json, colour: dict[str, str], title: str) -> Figure:
    figure = Figure(layout="constrained")
    ax, y = figure.subplots(), 0.0  # y counts lines of text, downwards
    for heading, items in lists(frame):
        ax.text(0, y, heading + ("" if items else ": none"), weight="bold", va="center")
        x = float(COLUMNS)
        for name, text in items:
            width = 0.5 + 0.165 * len(text)
            if x + width > COLUMNS:
                x, y = 0, y + 1.2
            box = {"facecolor": (colour[name], 0.35), "edgecolor": colour[name], "pad": 2}
            ax.text(x + 0.08, y, text, va="center", family="monospace", bbox=box)
            x += width
        y += 1.4
    ax.text(0, y, summary(frame), weight="bold", va="center")
    y = draw_pool(ax, frame, colour, y + 0.7)
    ax.set(xlim=(-0.05, COLUMNS), ylim=(y, -0.6), title=title)
    ax.set_axis_off()
    handles = [Patch(label=state, **style) for state, style in STYLES.items()]
    handles.append(Patch(label="×2: reference count", visible=False))
    figure.legend(handles=handles, loc="outside lower center", ncols=5, handlelength=1)
    figure.set_size_inches(6.6, 1 + 0.22 * y)
    return figure


def draw_pool(ax: Axes, frame: Json, colour: dict[str, str], top: float) -> float:
    """Each block with its number, its reference count and its owner. Return where it ends."""
    owners = {block: label(request) for request in frame["running"] for block in request["blocks"]}
    freed = {block: label(event) for event in frame["events"] for block in event.get("blocks", [])}
    for block in range(frame["num_blocks"]):
        x, y = block % COLUMNS, top + block // COLUMNS * 2.6
        style, lines, ink = STYLES["free"], [str(block), "", ""], "k"
        if count := frame["shared_blocks"].get(str(block)):
            style, lines[1], ink = STYLES["shared"], f"×{count}", "w"
        elif owner := owners.get(block):
            style = {"facecolor": (colour[owner], 0.35), "edgecolor": colour[owner]}
            lines[1:] = "×1", owner
        elif block in frame["findable_blocks"]:
            style = STYLES["free, still findable"]
        if block in freed and block not in owners:
            style = style | {"edgecolor": colour[freed[block]], "linestyle": ":"}
            lines[1:] = "freed", freed[block]
        ax.add_patch(Rectangle((x, y), 0.9, 2.4, **style))
        ax.text(x + 0.45, y + 0.15, "\n".join(lines), ha="center", va="top", color=ink)
    return y + 2.6
