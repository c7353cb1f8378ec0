"""The lesson's figures. Each takes plain data from a run and draws it."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Patch

STEP_KINDS = {"a step without B": "C7", "B's prompt": "C1", "one token of B": "C4"}


@dataclass
class Step:
    start: float
    end: float
    tokens: int  # of all requests
    own_tokens: int  # of the request that we follow


def life(
    sent: float, tokenized: float, queued: float, steps: list[Step], received: list[float]
) -> None:
    """One request, from the client to the engine and back. The times are from one clock."""

    def ms(time: float) -> float:
        return 1000 * (time - sent)

    figure, ax = plt.subplots(figsize=(8, 3.6))
    own = [step for step in steps if step.own_tokens]
    left, right = -0.15 * ms(received[-1]), 1.1 * ms(received[-1])
    for step in steps:
        colour = "C7" if not step.own_tokens else "C1" if step is own[0] else "C4"
        start, end = max(ms(step.start), left), min(ms(step.end), right)
        if start < end:
            ax.barh(2, end - start, 0.5, start, color=colour, edgecolor="white")
        if end - start > 0.02 * (right - left):
            ax.text((start + end) / 2, 2, str(step.tokens), ha="center", va="center", size=9)
    ax.plot([0, ms(tokenized), ms(queued)], [0, 1, 1.75], "o-", color="C3", markersize=5)
    for label, time, row in ("sent", sent, 0), ("tokenized", tokenized, 1):
        ax.annotate(
            label, (ms(time), row), (-7, 0), textcoords="offset points", ha="right", va="center"
        )
    for step, time in zip(own[-len(received) :], received, strict=True):
        ax.plot([ms(step.end), ms(time)], [1.75, 0], color="C0", linewidth=0.8)
    ax.plot([ms(time) for time in received], [0] * len(received), "o", color="C0", markersize=5)
    ax.text((ms(received[0]) + ms(received[-1])) / 2, -0.2, "chunks received", ha="center")
    ax.set_yticks([0, 1, 2], ["client B", "web server", "engine thread"])
    ax.set(xlim=(left, right), ylim=(2.4, -0.6))
    ax.set_xlabel("milliseconds since B was sent (the number in a step is its tokens)")
    ax.set_title(
        f"B waits {ms(own[0].start):.0f} ms to join a running batch, "
        f"and has its first token after {ms(received[0]):.0f} ms"
    )
    handles = [Patch(color=colour, label=label) for label, colour in STEP_KINDS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)


def saturation(
    clients: list[int],
    slots: int,
    throughput: list[float],
    ttft: list[list[float]],
    tpot: list[list[float]],
) -> None:
    """Throughput and two latencies, against the number of clients. `slots` is one of those."""
    figure, (speed, first, later) = plt.subplots(1, 3, figsize=(9, 3.4), sharex=True)
    speed.plot(clients, throughput, "o-", color="C2")
    speed.set(title="Throughput", ylabel="output tokens per second")
    for ax, runs, title in (first, ttft, "TTFT"), (later, tpot, "TPOT"):
        for p, style, colour in (95, "s-", "C1"), (50, "o-", "C0"):
            heights = [1000 * np.percentile(values, p) for values in runs]
            ax.plot(clients, heights, style, color=colour, label=f"p{p}")
        ax.set(title=title, ylabel="milliseconds")
    first.legend(loc="upper left")
    for ax in speed, first, later:
        ax.axvspan(slots, 1.2 * clients[-1], color="0.93", zorder=0)
        ax.set(xscale="log", xlabel="clients", xlim=(clients[0] / 1.2, 1.2 * clients[-1]))
        ax.set_xticks(clients, map(str, clients))
        ax.minorticks_off()
        ax.set_ylim(0, 1.08 * ax.get_ylim()[1])
    full = clients.index(slots)
    gain, cost = throughput[-1] / throughput[full], np.median(ttft[-1]) / np.median(ttft[full])
    figure.suptitle(
        f"From {slots} clients to {clients[-1]}: {gain:.1f} times the throughput, "
        f"and {cost:.0f} times the median TTFT"
    )
