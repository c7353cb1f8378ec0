"""The figures of the kernels track. Each takes plain data from a run and draws it."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator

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
