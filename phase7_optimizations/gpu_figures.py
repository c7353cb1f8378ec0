"""The figures of the Triton chapter: what a GPU is made of, and how work is laid out on it."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

MEMORY, ARITHMETIC, WORK, IDLE = "C4", "C1", "C6", "0.93"

Place = tuple[float, float, float, float]  # left, top, width, height


def box(ax: Axes, place: Place, colour: str, text: str = "", **style: Any) -> None:
    left, top, width, height = place
    ax.add_patch(Rectangle((left, top), width, height, fc=colour, ec="0.3", **style))
    ax.text(left + width / 2, top + height / 2, text, ha="center", va="center", size=9)


def link(ax: Axes, x: float, top: float, bottom: float, label: str = "") -> None:
    arrow = {"arrowstyle": "<->", "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", (x, top), (x, bottom), arrowprops=arrow)
    ax.text(x + 0.8, (top + bottom) / 2, label, va="center", size=9)


def legend(ax: Axes, colours: dict[str, str]) -> None:
    handles = [Patch(fc=colour, ec="0.3", label=name) for name, colour in colours.items()]
    ax.figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), fontsize=9)


def hardware() -> None:
    """An H100 from its main memory up, and one of its SMs enlarged."""
    _, ax = plt.subplots(figsize=(8, 4.4))
    box(ax, (0, 0, 32, 29), "none", ls="--")
    ax.text(1, 2.2, "the chip, with 132 SMs", size=9)
    for i, j in np.ndindex(11, 12):
        box(ax, (1.2 + 2.5 * j, 3.4 + 1.5 * i, 2.1, 1.15), "0.8", lw=0.4)
    link(ax, 16, 19.8, 23.5)
    box(ax, (1.2, 23.5, 29.6, 4.3), MEMORY, "L2 cache: 50 MB")
    link(ax, 16, 27.8, 34, "3.35 TB/s")
    box(ax, (0, 34, 32, 6), MEMORY, "main memory (HBM): 80 GB\nweights, KV cache, every tensor")

    box(ax, (28.7, 3.4, 2.1, 1.15), "0.3")
    for start, end in (3.4, 0), (4.55, 40):
        ax.plot((30.8, 38), (start, end), color="0.5", lw=0.8, ls=":")
    box(ax, (38, 0, 42, 40), IDLE)
    ax.text(39, 2.2, "one SM", size=9)
    for top in 3.4, 11:
        box(ax, (39, top, 40, 6.8), "w")
        ax.text(40, top + 2, "a program: 4 warps of 32 threads", size=9)
        for warp in range(4):
            box(ax, (40 + 9.7 * warp, top + 2.9, 8.9, 3.1), WORK)
            for row, column in np.ndindex(4, 8):
                ax.plot(40.95 + 9.7 * warp + column, top + 3.5 + 0.63 * row, "k.", ms=1.5)
    for quarter in range(4):
        left = 39 + 10.2 * quarter
        box(ax, (left, 19.6, 9.4, 3), ARITHMETIC, "plain units")
        box(ax, (left, 23, 9.4, 3), ARITHMETIC, "tensor core")
    box(ax, (39, 26.8, 40, 4.3), MEMORY, "registers: 256 KB, divided among threads")
    link(ax, 59, 31.1, 34.5)
    box(ax, (39, 34.5, 40, 4.3), MEMORY, "shared memory: 228 KB, divided among programs")
    ax.set(xlim=(-0.5, 80.5), ylim=(40.5, -0.5))
    ax.set_title("An H100 holds 80 GB, but an SM has only half a megabyte at hand")
    ax.axis("off")
    legend(ax, {"memory": MEMORY, "arithmetic": ARITHMETIC, "a warp (a dot is a thread)": WORK})


def programs(size: int, tile: int) -> None:
    """A vector cut into tiles, of which the last reaches past its end."""
    _, ax = plt.subplots(figsize=(8, 1.9))
    count = -(-size // tile)
    for i in range(count * tile):
        box(ax, (i, 1.3, 1, 1), MEMORY if i < size else IDLE, f"x + {i}")
        ax.text(i + 0.5, 2.8, str(i < size), ha="center", va="center", size=9)
    for program in range(count):
        box(ax, (program * tile + 0.05, 0, tile - 0.1, 1), WORK, f"program {program}")
    for y, name in (0.5, "grid"), (1.8, "pointers"), (2.8, f"mask, i < {size}"):
        ax.text(-0.2, y, name, ha="right", va="center", size=9)
    ax.set(xlim=(-1.8, count * tile + 0.1), ylim=(3.2, -0.1))
    ax.set_title(f"{count} tiles of {tile} cover {size} numbers, and {count * tile - size} more")
    ax.axis("off")
    legend(ax, {"the vector": MEMORY, "someone else's memory": IDLE})


def attention_grid(owners: list[str], kv_heads: int, splits: int) -> None:
    """`owners` names the request that each tile of queries belongs to, or is "" for a spare one."""
    size = 8, 1.6 + 0.35 * kv_heads
    figure, axes = plt.subplots(1, splits, figsize=size, sharey=True, squeeze=False)
    for split, ax in enumerate(axes[0]):
        for tile, head in np.ndindex(len(owners), kv_heads):
            box(ax, (tile - 0.45, head - 0.45, 0.9, 0.9), WORK if owners[tile] else IDLE)
            ax.text(tile, head, owners[tile], ha="center", va="center")
        ax.set(xlim=(-0.5, len(owners) - 0.5), ylim=(kv_heads - 0.5, -0.5))
        ax.set(xticks=range(len(owners)), yticks=range(kv_heads), xlabel="tile of queries")
        ax.set_title(f"split {split} of the keys", size=10)
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    axes[0, 0].set_ylabel("KV head")
    requests, count = len(set(owners) - {""}), len(owners) * kv_heads * splits
    figure.suptitle(f"One launch turns {requests} requests into {count} programs", fontsize=11)
    legend(axes[0, 0], {"a program, with its request": WORK, "spare: it returns at once": IDLE})


def timeline(operations: list[tuple[str, float, float]]) -> None:
    """Each operation's name, and its start and end in microseconds, from a profile."""
    _, ax = plt.subplots(figsize=(8, 2.2))
    begin, end = operations[0][1], operations[-1][2]
    named = [(name, ((a - begin) / 1e3, (b - a) / 1e3)) for name, a, b in operations]
    products = [bar for name, bar in named if name == "aten::linear"]
    others = [bar for name, bar in named if name != "aten::linear"]
    bars = sorted(products + others)
    ends = [start + length for start, length in bars]
    gaps = [(stop, start - stop) for stop, (start, _) in zip(ends, bars[1:], strict=False)]
    lanes = {"products with weights": products, "other operations": others, "gaps: Python": gaps}
    for lane, (spans, colour) in enumerate(zip(lanes.values(), ("C0", "C1", "0.4"), strict=True)):
        ax.broken_barh(spans, (lane - 0.35, 0.7), color=colour, lw=0)
    shares = [1e3 * sum(length for _, length in spans) / (end - begin) for spans in lanes.values()]
    ax.set_yticks(range(3), [f"{name}, {s:.0%}" for name, s in zip(lanes, shares, strict=True)])
    ax.set(xlabel="time (ms)", ylim=(2.6, -0.6))
    ax.set_title(
        f"One layer on this CPU: {len(products)} of {len(bars)} operations"
        f" take {shares[0]:.0%} of the time"
    )
