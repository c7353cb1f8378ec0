"""The lesson's figures. Each takes plain data from a run and draws it."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogLocator

Matrix = list[list[int]]
Points = dict[str, tuple[float, float]]  # a label, and (FLOPs per byte, FLOPs per second)


def search(masses: list[float], wanted: float) -> None:
    """The probability at or above each cutoff that the search tried, in order."""
    _, ax = plt.subplots()
    passes, mass = np.arange(1, len(masses) + 1), np.array(masses)
    enough = mass >= wanted
    ax.axhline(wanted, color="0.5", ls=":", label=f"top_p = {wanted}")
    ax.plot(passes, mass, color="C7")
    ax.plot(passes[enough], mass[enough], "o", color="C0", label="enough: the bit is set")
    ax.plot(passes[~enough], mass[~enough], "x", color="C3", label="too little: it stays clear")
    ax.set(xlabel="pass over the row", ylabel="probability at or above the cutoff")
    ax.set_title("Each pass settles one bit of the cutoff")
    ax.legend(loc="lower right")


def tile(rows: int, inputs: int, panels: int, tile_rows: int) -> None:
    """Which part of the input and of the weights one tile of the result comes from."""
    _, ax = plt.subplots(figsize=(8, 2.8))
    lanes = 4  # as drawn
    outputs = panels * lanes
    matrices = (  # each has a name, a shape, and the shape and the name of its marked part
        ("input", (rows, inputs), (tile_rows, inputs), "ROWS rows"),
        ("weights", (inputs, outputs), (inputs, lanes), "a panel, LANES wide"),
        ("result", (rows, outputs), (tile_rows, lanes), "a tile, in registers"),
    )
    left = 0
    for (name, shape, part, label), sign in zip(matrices, ("@", "=", ""), strict=True):
        for i, j in np.ndindex(shape):
            colour = "C4" if i < part[0] and j < part[1] else "0.92"
            ax.add_patch(Rectangle((left + j, i), 1, 1, fc=colour, ec="white"))
        ax.text(left, -0.4, label, va="bottom", color="C0")
        ax.text(left + shape[1] / 2, rows + 0.4, name, ha="center", va="top")
        ax.text(left + shape[1] + 2, inputs / 2, sign, ha="center", va="center", size=14)
        left += shape[1] + 4
    down = inputs + 4 + lanes / 2
    ax.annotate("", (down, inputs - 0.5), (down, 0.5), arrowprops={"arrowstyle": "->"})
    ax.set(xlim=(0, left - 4), ylim=(rows + 2, -2), aspect=1)
    ax.set_title(f"One run down a panel serves {tile_rows} rows")
    ax.axis("off")


def roofline(bandwidth: float, peak: float, kernels: dict[str, Points]) -> None:
    _, ax = plt.subplots(figsize=(8, 4.2))
    ridge = peak / bandwidth
    x = np.array([0.35, ridge, 300])
    ax.plot(x, np.minimum(peak, bandwidth * x) / 1e9, "k", label="roof: bandwidth, then peak")
    styles = ("C1", "s-", (4, -12)), ("C0", "o-", (4, -12)), ("C2", "D", (-4, 7))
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


def drafts(steps: list[tuple[list[str], int, str]]) -> None:
    """Each step's drafts, how many of them were accepted, and the token the model added."""
    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.3 * len(steps)))
    width = max(len(guesses) for guesses, _, _ in steps)
    colours = {"accepted": "C4", "rejected": "C1", "dropped with it": "0.93", "the model's": "C6"}
    good, bad, dropped, own = colours.values()
    for row, (guesses, accepted, token) in enumerate(steps):
        fills = [good] * accepted + [bad] + [dropped] * width
        cells = [*zip(range(width), guesses, fills, strict=False), (width, token, own)]
        for column, text, colour in cells:
            ax.add_patch(Rectangle((column - 0.47, row - 0.43), 0.94, 0.86, fc=colour))
            ax.text(column, row, ascii(text)[1:-1], ha="center", va="center", parse_math=False)
    ax.set_xticks(range(width + 1), [*(f"draft {i + 1}" for i in range(width)), "then"])
    ax.set_yticks(range(len(steps)), [f"step {row + 1}" for row in range(len(steps))])
    tokens = sum(accepted + 1 for _, accepted, _ in steps)
    ax.set(xlim=(-0.5, width + 0.5), ylim=(len(steps) - 0.5, -0.5))
    ax.set_title(f"{len(steps)} steps of the large model give {tokens} tokens")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def tokens_per_step(counts: list[int], runs: dict[str, tuple[list[float], list[float]]]) -> None:
    """Each run has what was measured, and what the formula gives, for those numbers of drafts."""
    _, ax = plt.subplots(figsize=(8, 3.6))
    ax.plot(counts, np.add(counts, 1), ":", color="0.5", label="every draft accepted")
    for i, (name, (measured, formula)) in enumerate(runs.items()):
        ax.plot(counts, formula, color=f"C{i}", label=f"formula, {name}")
        ax.plot(counts, measured, "os^D"[i % 4], color=f"C{i}", label="measured")
    ax.set(xlabel="drafts in a step, $k$", ylabel="tokens per step", ylim=(0, None))
    ax.set_title("The lower the acceptance rate, the sooner more drafts stop paying")
    ax.legend(loc="upper left", fontsize=9)


def rounding(matrix: np.ndarray, group: np.ndarray, scale: float, codes: np.ndarray) -> None:
    """All the weights of a matrix, and one group of them beside what its codes stand for."""
    _, (whole, one) = plt.subplots(1, 2, figsize=(8, 3.4), width_ratios=(2, 3))
    whole.hist(matrix.ravel(), bins=80, log=True, color="C0")
    whole.set(xlabel="weight", ylabel="how many (log scale)")
    whole.set_title(f"The largest is {abs(matrix).max() / matrix.std():.0f} times a typical one")
    at = np.arange(len(group))
    one.hlines(np.arange(-8, 8) * scale, -1, len(group), color="0.88", lw=1, zorder=0)
    one.vlines(at, group, codes * scale, color="C3")
    one.plot(at, group, "o", color="C0", ms=4, label="weight")
    one.plot(at, codes * scale, "_", color="C3", ms=8, label="scale \u00d7 code")
    one.set(xlabel="place in the group", ylabel="weight", xlim=(-1, len(group)))
    one.set_title("With 4 bits, each moves to one of 16 levels")
    one.margins(y=0.2)
    one.legend(loc="upper center", ncols=2, fontsize=9, borderaxespad=0)


def outliers(x: np.ndarray, mixed: np.ndarray, group: int) -> None:
    """One token's input to a layer, before and after mixing, with how far each scale must reach."""
    _, axes = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True)
    edges = np.arange(0, len(x) + 1, group)
    titles = "An outlier coarsens only its own group", "Mixing spreads it over the group"
    for ax, values, title in zip(axes, (abs(x), abs(mixed)), titles, strict=True):
        ax.vlines(np.arange(len(x)), 0, values, color="C0", lw=0.8)
        ax.axhline(values.max(), color="C3", ls=":", label="reach of one scale for all")
        reach = values.reshape(-1, group).max(axis=1)
        ax.stairs(reach, edges, baseline=None, color="C1", lw=1.5, label="of one for each group")
        ax.set(xlabel="place in the vector", title=title)
    axes[0].set_ylabel("size of the activation")
    axes[1].legend(loc="upper right", fontsize=9)


def trade(columns: dict[str, dict[str, float]]) -> None:
    """For each quantity, its value in each precision."""
    figure, axes = plt.subplots(1, len(columns), figsize=(8, 2.8))
    for ax, (quantity, values) in zip(axes, columns.items(), strict=True):
        bars = ax.bar(list(values), list(values.values()), color=["C1", "C0", "C2"])
        ax.bar_label(bars, fmt="{:.3g}")
        ax.set_ylabel(quantity)
        ax.margins(y=0.12)
    figure.suptitle("8 bits cost almost no quality, and 4 bits cost much more", fontsize=11)


def expert_tiles(starts: list[int], rows: int, tiles: int) -> None:
    """The grid of a grouped product: whose each tile is, and how many of its rows are real."""
    _, ax = plt.subplots(figsize=(8, 2.4))
    for expert, (start, end) in enumerate(zip(starts, starts[1:], strict=False)):
        first, following = start // rows + expert, end // rows + expert + 1
        for tile in range(first, following):
            real = min(max(end - start - (tile - first) * rows, 0), rows)
            ax.bar(tile, rows, color="none", edgecolor=f"C{expert}", linewidth=2)
            ax.bar(tile, real, color=f"C{expert}", alpha=0.5)
            ax.text(
                tile, rows / 2, f"expert {expert}\n{real or 'no'} tasks", ha="center", va="center"
            )
    ax.set(xlabel="tile", ylabel="rows", xticks=range(tiles), yticks=[0, rows])
    ax.set_title(f"{tiles} tiles are enough however {starts[-1]} tasks are shared")
