"""Latency against load: what each user pays as the server is given more to do."""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .report import PERCENTILES, Run, percentile
from .results import FORMAT, is_taken, write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANELS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "total": "Total latency",
}
STYLES = [("#0072B2", "o"), ("#E69F00", "s"), ("#CC79A7", "^")]  # one for each percentile


def plot_latency(runs: Sequence[Run], path: str | Path | None = None) -> "Figure":
    """Draw throughput and the four latencies, and save them if a path is given."""
    from matplotlib.figure import Figure  # an optional dependency

    if len({run.load.rate is None for run in runs}) != 1:
        raise ValueError("a plot needs runs that all have a rate, or all a concurrency")
    runs = sorted(runs, key=load_of)
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplot_mosaic([["speed", "ttft", "tpot"], ["speed", "itl", "total"]])
    panels["speed"].plot([load_of(r) for r in runs], [r.throughput for r in runs], "o-k")
    panels["speed"].set(title="Throughput", ylabel="output tokens per second")
    for name, title in PANELS.items():
        draw_latency(panels[name], runs, name)
        panels[name].set(title=title, ylabel="milliseconds")
    for axes in panels.values():
        axes.set_xlabel("requests per second" if runs[0].load.rate else "concurrent clients")
        axes.set_xscale("log")
        loads = sorted({load_of(run) for run in runs})
        axes.set_xticks(loads, [f"{load:g}" for load in loads])
        axes.minorticks_off()
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
    panels["ttft"].legend()
    figure.suptitle(finding(runs), parse_math=False)
    if path is not None:
        path, image = Path(path), io.BytesIO()
        check_plot_path(path)
        figure.savefig(image, format=path.suffix[1:].lower(), metadata={"Creator": FORMAT})
        write_whole(path, image.getvalue())
    return figure


def load_of(run: Run) -> float:
    return run.load.rate or min(run.load.concurrency or len(run.timings), len(run.timings))


def draw_latency(axes: "Axes", runs: Sequence[Run], name: str) -> None:
    points = [(load_of(run), values) for run in runs if (values := run.latencies()[name])]
    for p, (colour, marker) in zip(PERCENTILES, STYLES, strict=True):
        heights = [1000 * percentile(values, p) for _, values in points]
        axes.plot([load for load, _ in points], heights, color=colour, marker=marker, label=f"p{p}")


def finding(runs: Sequence[Run]) -> str:
    best = max(runs, key=lambda run: run.throughput)
    text = f"{best.workload.name}: at best {best.throughput:,.0f} tokens per second ({best.load})"
    failed = sum(run.failures.total() for run in runs)
    return f"{text}; {failed} failed requests are left out" if failed else text


def check_plot_path(path: Path) -> None:
    """Our plots name their creator, which is how we tell them from somebody's photograph."""
    if find_spec("matplotlib") is None:
        raise ValueError("a plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a plot's name must end in .png, .svg or .pdf, got {path}")
    marks = f"Creator\0{FORMAT}", f"<dc:title>{FORMAT}<", f"/Creator ({FORMAT})"  # PNG, SVG, PDF
    if is_taken(path) and not any(mark.encode() in path.read_bytes() for mark in marks):
        raise ValueError(
            f"{path} is not a plot by stepllm bench, so it is not overwritten: choose another name"
        )
