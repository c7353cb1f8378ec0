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
from matplotlib.patches import Rectangle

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
        self.paused: set[Request] = set()  # preempted, and not yet back
        self.events: list[Json] = []  # since the last frame

    def note(self, kind: str, request: Request, **details: Any) -> None:
        self.events.append({"kind": kind, **identify(request), **details})

    def add(self, arrival: Arrival) -> None:
        self.engine.add_request(arrival.name, arrival.prompt, arrival.params)
        request = self.engine.requests[arrival.name]
        self.note("arrived", request, prompt_tokens=len(request.prompt_token_ids))

    def step(self) -> Json:
        requests, was_waiting = dict(self.engine.requests), list(self.engine.scheduler.waiting)
        self.engine.step()
        step, batch = self.engine.trace[-1], []

        for name in step.preempted:
            self.paused.add(requests[name])
            self.note("preempted", requests[name])
        for name, tokens in step.computed.items():
            request, generated = requests[name], step.generated.get(name, 0)
            batch.append(identify(request) | {"tokens": tokens, "generated": generated})
            if request in was_waiting:
                self.note("resumed" if request in self.paused else "admitted", request)
                self.paused.discard(request)
        ended = [request for request in requests.values() if request.finish_reason is not None]
        for request in ended:
            self.note("ended", request, reason=request.finish_reason, held=self.held(request))

        slots = len(self.engine.scheduler.running) + len(ended)
        return self.frame(batch, self.waiting_for(batch, slots))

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
        events, self.events = self.events, []
        return {
            "step": stats.forward_calls,
            "capacity": scheduler.kv.capacity,
            "running": [self.describe(request) for request in scheduler.running],
            "waiting": [self.describe(request) for request in scheduler.waiting],
            "num_waiting": len(scheduler.waiting),
            "waiting_for": waiting_for,
            "batch": batch,
            "events": events,
            "generated_tokens": stats.generated_tokens,
            "preemptions": stats.preemptions,
        }

    def held(self, request: Request) -> int:
        """In the last step. Its newest token gets room in the next."""
        return len(request.token_ids) - self.engine.trace[-1].generated.get(request.request_id, 0)

    def describe(self, request: Request) -> Json:
        return identify(request) | {
            "prompt_tokens": len(request.prompt_token_ids),
            "output_tokens": len(request.output_token_ids),
            "computed_tokens": request.num_computed_tokens,
            "held": self.held(request) if request in self.engine.scheduler.running else 0,
            "preempted": request in self.paused,
        }


def identify(request: Request) -> Json:
    return {"id": request.request_id, "index": 0}  # a prompt has only one answer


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

WIDTH = 12  # of the picture, in its own units


def colours(frames: list[Json]) -> dict[str, str]:
    """In order of first appearance, as in the player."""
    seen = [r["id"] for f in frames for r in f["events"] + f["running"] + f["waiting"]]
    return {name: f"C{number % 6}" for number, name in enumerate(dict.fromkeys(seen))}


def lists(frame: Json) -> list[tuple[str, list[tuple[str, str]]]]:
    """The queues and the batch: a heading, then a label and a few words for each request."""

    def queued(r: Json) -> tuple[str, str]:
        pause = " paused" if r["preempted"] else ""
        return r["id"], f"{r['id']}: {r['prompt_tokens']} + {r['output_tokens']}{pause}"

    why = f" (no {frame['waiting_for']} to spare in this step)" if frame["waiting_for"] else ""
    return [
        ("Running (prompt + answer tokens)", [queued(r) for r in frame["running"]]),
        (f"Waiting{why}", [queued(r) for r in frame["waiting"]]),
        (
            "Batch (tokens computed)",
            [(e["id"], f"{e['id']}: {e['tokens']}") for e in frame["batch"]],
        ),
    ]


def summary(frame: Json) -> str:
    held = sum(request["held"] for request in frame["running"])
    freed = sum(event.get("held", 0) for event in frame["events"])
    rest = f", and {freed} just freed (dotted)" if freed else ""
    return f"KV cache: {held} of {frame['capacity']} tokens held{rest}"


def draw(frame: Json, colour: dict[str, str], title: str) -> Figure:
    figure = Figure(layout="constrained")
    ax, y = figure.subplots(), 0.0  # y counts lines of text, downwards
    for heading, items in lists(frame):
        ax.text(0, y, heading + ("" if items else ": none"), weight="bold", va="center")
        x = float(WIDTH)
        for name, text in items:
            width = 0.5 + 0.165 * len(text)
            if x + width > WIDTH:
                x, y = 0, y + 1.2
            box = {"facecolor": (colour[name], 0.35), "edgecolor": colour[name], "pad": 2}
            ax.text(x + 0.08, y, text, va="center", family="monospace", bbox=box)
            x += width
        y += 1.4
    ax.text(0, y, summary(frame), weight="bold", va="center")
    y = draw_cache(ax, frame, colour, y + 0.7)
    ax.set(xlim=(-0.05, WIDTH), ylim=(y, -0.6), title=title)
    ax.set_axis_off()
    figure.set_size_inches(6.6, 0.7 + 0.22 * y)
    return figure


def draw_cache(ax: Axes, frame: Json, colour: dict[str, str], top: float) -> float:
    """One bar of tokens, with each request's share. Return where it ends."""
    ax.add_patch(Rectangle((0, top), WIDTH, 1.4, facecolor="0.92"))
    x = 0.0
    for request in frame["running"] + [e for e in frame["events"] if e["kind"] == "ended"]:
        name, width = request["id"], WIDTH * request["held"] / frame["capacity"]
        style: Json = {"facecolor": (colour[name], 0.35), "edgecolor": colour[name]}
        if "reason" in request:  # it held its share until the step's end
            style |= {"fill": False, "linestyle": ":"}
        ax.add_patch(Rectangle((x, top), width, 1.4, **style))
        ax.text(x + width / 2, top + 0.7, name, ha="center", va="center")
        x += width
    return top + 1.6
