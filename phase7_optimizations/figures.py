"""The lesson's figures. Each takes plain data from a run and draws it."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogLocator

Matrix = list[list[int]]
Points = dict[str, tuple[float, float]]  # a label, and (FLOPs per byte, FLOPs per second)


def roofline(bandwidth: float, peak: float, kernels: dict[str, Points]) -> None:
    _, ax = plt.subplots(figsize=(8, 4.2))
    ridge = peak / bandwidth
    x = np.array([0.35, ridge, 300])
    ax.plot(x, np.minimum(peak, bandwidth * x) / 1e9, "k", label="roof: bandwidth, then peak")
    styles = ("C1", "s-", (4, -12)), ("C0", "D", (6, -12))
    for (name, points), (colour, style, shift) in zip(kernels.items(), styles, strict=False):
        intensity, rate = np.array(list(points.values())).T
        ax.plot(intensity, rate / 1e9, style, color=colour, label=name)
        for label, at in zip(points, zip(intensity, rate / 1e9, strict=True), strict=True):
            ax.annotate(label, at, shift, textcoords="offset points", c=colour)
    ax.set(xscale="log", yscale="log", xlabel="arithmetic intensity (FLOPs per byte)")
    ax.set(ylabel="GFLOP/s", title=f"Below {ridge:.0f} FLOPs per byte, memory sets the limit")
    ax.margins(y=0.12)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.minorticks_off()
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter("{x:g}")
    ax.legend(loc="lower right")


def tiles(scores: list[float], size: int, bests: list[float]) -> None:
    """The table of scores cut into tiles, and one of its rows with the best score so far."""
    figure, (table, row) = plt.subplots(1, 2, figsize=(8, 3.6), width_ratios=(2, 3))
    count, length = len(bests), len(scores)
    colours = {"done, and forgotten": "C4", "in memory now": "C1", "to come": "C7", "masked": "w"}
    done, now, later, masked = colours.values()
    for i, j in np.ndindex(count, count):
        colour = masked if j > i else done if i < count - 1 or j < 1 else now if j == 1 else later
        table.add_patch(Rectangle((j * size, i * size), size, size, fc=colour, ec="0.3"))
    table.set(xlim=(0, length), ylim=(length, 0), aspect=1, xlabel="key", ylabel="query")
    edges = range(0, length + 1, size)
    table.set(xticks=edges, yticks=edges, title="Only one tile exists at a time")
    handles = [Patch(fc=colour, ec="0.3", label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower left", ncols=4, fontsize=9)
    row.bar(np.arange(length) + 0.5, scores, color="C7", label="one query's scores")
    row.stairs(bests, edges, baseline=None, color="C0", lw=2, label="best so far, $m$")
    for i in range(1, count):
        shrink = np.exp(bests[i - 1] - bests[i])
        row.text((i + 0.5) * size, bests[i] + 0.15, f"\u00d7 {shrink:.2f}", ha="center")
    row.set(xticks=edges, xlabel="key", ylabel="score", ylim=(0, max(scores) + 1.8))
    row.set_title("A better score shrinks the earlier sums")
    row.legend(loc="upper left", ncols=2)


def memory(lengths: list[int], peaks: dict[str, list[int]]) -> None:
    _, ax = plt.subplots()
    growth = []
    for (name, values), colour, marker in zip(peaks.items(), ("C1", "C0"), "so", strict=True):
        ax.plot(lengths, np.array(values) / 2**20, color=colour, marker=marker, label=name)
        ax.annotate(f"  {values[-1] / 2**20:.0f} MiB", (lengths[-1], values[-1] / 2**20))
        growth.append((values[-1] / values[-2]) ** (1 / np.log2(lengths[-1] / lengths[-2])))
    ax.set(xscale="log", yscale="log", xlim=(lengths[0] * 0.9, lengths[-1] * 1.4))
    ax.set_xticks(lengths, map(str, lengths))
    ax.minorticks_off()
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="prompt length (tokens)", ylabel="peak extra memory (MiB)")
    ax.set_title(f"Twice the length: {growth[0]:.1f} times the memory, or {growth[1]:.1f} in tiles")
    ax.legend()


def buckets(sizes: list[int], steps: list[tuple[int, int | None]]) -> None:
    """`steps` has each step's number of requests, and its bucket if it can replay a graph."""
    _, (stairs, run) = plt.subplots(1, 2, figsize=(8, 3.2), width_ratios=(2, 3))
    counts = range(1, sizes[-1] + 1)
    stairs.bar(counts, [min(s for s in sizes if s >= n) for n in counts], 1, color="C1")
    stairs.bar(counts, counts, 1, color="C0")
    stairs.set(xlabel="requests in the batch", ylabel="rows computed", yticks=[1, *sizes[2:]])
    stairs.set_title(f"{len(sizes)} graphs serve {sizes[-1]} batch sizes")
    at, real = np.arange(1, len(steps) + 1), np.array([count for count, _ in steps])
    padded = np.array([size or 0 for _, size in steps])
    run.bar(at, padded, 1, color="C1", label="padding")
    run.bar(at, real * (padded > 0), 1, color="C0", label="requests")
    run.bar(at, real * (padded == 0), 1, color="C7", label="no graph (prefill)")
    run.set(xlabel="step", ylabel="requests, with padding")
    run.set_title(f"{np.mean(padded > 0):.0%} of this run's steps fit a graph")
    run.set_ylim(0, sizes[-1] * 1.2)
    run.legend(loc="upper center", ncols=3, fontsize=9, columnspacing=1)


def draw_matrix(ax: Axes, left: float, y: float, rows: Matrix, colour: str) -> None:
    """Centred on the height y."""
    for i, j in np.ndindex(len(rows), len(rows[0])):
        top = y - len(rows) / 2 + i
        ax.add_patch(Rectangle((left + j, top), 1, 1, fc=colour, ec="white"))
        ax.text(left + j + 0.5, top + 0.5, str(rows[i][j]), ha="center", va="center")


def split(x: Matrix, ranks: list[list[Matrix]], total: Matrix) -> None:
    """For each of two ranks: its part of A, its hidden values, its part of B, and its term."""
    _, ax = plt.subplots(figsize=(8, 2.8))
    for rank, (matrices, colour) in enumerate(zip(ranks, ("C4", "C1"), strict=True)):
        y = 3 * rank
        ax.text(-0.4, y, f"rank {rank}", ha="right", va="center")
        draw_matrix(ax, 0, y, x, "0.9")
        for i, (rows, sign) in enumerate(zip(matrices, "@\u2192@=", strict=True)):
            ax.text(2.5 + 3 * i, y, sign, ha="center", va="center")
            draw_matrix(ax, 3 + 3 * i, y, rows, colour)
        ax.annotate("", (15.9, 1.5), (14.1, y), arrowprops={"arrowstyle": "->"})
    draw_matrix(ax, 16, 1.5, total, "0.9")
    names = "$x$", "columns\nof $A$", "after\nReLU", "rows\nof $B$", "a term"
    for i, name in enumerate(names):
        ax.text(1 + 3 * i, -1.2, name, ha="center", va="bottom")
    ax.text(17, 0.7, "all-reduce:\nthe sum", ha="center", va="bottom")
    ax.set(xlim=(-2, 18.4), ylim=(4.2, -2.6), aspect=1)
    ax.set_title("Columns first, then rows: the ranks talk only at the end")
    ax.axis("off")
