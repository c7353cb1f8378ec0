"""The lesson's diagrams. Each draws tensors that the engine has computed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Circle, Rectangle, Wedge
from torch import Tensor

GAP = 3  # between two tables, measured in their entries


def tables(ax: Axes, heads: Sequence[Tensor], top: float) -> None:
    """Matrices side by side and to scale. A larger number is darker."""
    for head, matrix in enumerate(heads):
        rows, columns = matrix.shape
        left = (head - len(heads) / 2) * (columns + GAP) + GAP / 2
        colour = f"C{head}" if len(heads) > 1 else "0.2"
        shades = LinearSegmentedColormap.from_list("", ["w", colour])
        extent = left, left + columns, top + rows, top
        ax.imshow(matrix.abs().sqrt(), cmap=shades, vmin=0, extent=extent, interpolation="nearest")
        ax.add_patch(Rectangle((left, top), columns, rows, fill=False, edgecolor=colour))


def attention_shapes(
    x: Tensor, qkv: Sequence[Tensor], weights: Tensor, mixed: Tensor, out: Tensor
) -> None:
    """Every tensor between attention's input and its output, with a table for each head."""
    figure, ax = plt.subplots(figsize=(6, 6.6))
    q, k, v = qkv
    # What makes it, its name, the tensor, and which of its dimensions counts the heads.
    stages = [
        ("", "input", x, None),
        ("project, cut into heads, turn q and k", "queries", q, 1),
        ("", "keys", k, 1),
        ("", "values", v, 1),
        ("queries · keys, mask, softmax", "weights", weights, 0),
        ("weights × values", "results", mixed, 1),
        ("join the heads; project", "output", out, None),
    ]
    top, half = 0, x.shape[1] / 2 + 3 * GAP
    for operation, name, tensor, heads in stages:
        if operation:
            arrow = {"arrowstyle": "-|>", "color": "k"}
            ax.annotate("", (-45, top + 12), (-45, top - 1), arrowprops=arrow)
            ax.text(-41, top + 5.5, operation, va="center", size=11)
            top += 14
        tables(ax, [tensor] if heads is None else tensor.unbind(heads), top)
        middle = top + len(x) / 2
        ax.text(-half, middle, name, ha="right", va="center", size=11, weight="bold")
        ax.text(half, middle, str(list(tensor.shape)), va="center", size=11)
        top += len(x) + GAP
    ax.set(xlim=(-half - 30, half + 42), ylim=(top, -GAP))
    ax.set_title("Each head works alone, and a token keeps its row", size=12)
    ax.set_axis_off()
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for _, name, tensor, _ in stages)
    figure.set_label(f"The tensors in one layer's attention, from top to bottom: {shapes}.")


def clock(ax: Axes, query: Sequence[float], key: Sequence[float]) -> str:
    """Two pairs of numbers as hands. Return the caption, which gives the angle between them."""
    start, end = (math.degrees(math.atan2(b, a)) for a, b in (key, query))
    ax.add_patch(Circle((0, 0), 1, fill=False, edgecolor="C7"))
    ax.add_patch(Wedge((0, 0), 0.6, start, end, color="C7", alpha=0.5))
    ax.plot([0, 1], [0, 0], ":", color="0.4")
    for name, (a, b), colour in ("q", query, "C0"), ("k", key, "C1"):
        arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", (a, b), (0, 0), arrowprops=arrow)
        ax.text(1.2 * a, 1.2 * b, name, ha="center", va="center", size=12, weight="bold")
    caption = f"{(end - start) % 360:.0f}° apart"
    ax.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35), xticks=[], yticks=[], aspect="equal")
    ax.set_xlabel(caption, size=11)
    ax.spines[:].set_visible(False)
    return caption


def rope_hands(turned: Tensor, places: Sequence[tuple[int, int]], pairs: Mapping[str, int]) -> None:
    """A clock for each named pair, and for each (query's position, key's position).

    `turned` is one vector as it has been rotated for every position: [positions, head_dim].
    """
    figure = plt.figure(figsize=(6, 4.7))
    grid: Any = figure.subplots(len(pairs), len(places), squeeze=False)
    sentences = ["A pair of a query's numbers and a pair of a key's, drawn as clock hands."]
    for axes, (name, pair) in zip(grid, pairs.items(), strict=True):
        hands = turned[:, [pair, pair + turned.shape[1] // 2]].tolist()
        axes[0].set_ylabel(f"{name} (pair {pair})", size=11)
        for ax, (m, n) in zip(axes, places, strict=True):
            caption = clock(ax, hands[m], hands[n])
            sentences.append(f"At positions {m} and {n}, the {name} are {caption}.")
    for ax, (m, n) in zip(grid[0], places, strict=True):
        ax.set_title(f"q at {m}, k at {n}", size=11)
    figure.suptitle("The angle between the hands depends only on the distance", size=12)
    figure.set_label(" ".join(sentences))
