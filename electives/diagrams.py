"""The lessons' diagrams. Each draws a structure that the engine has built."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle

Call = tuple[str, int, float, float]  # what the host did, for which step, its start and its end

MIDDLE: dict[str, Any] = {"ha": "center", "va": "center", "size": 11}
LEGEND: dict[str, Any] = {"loc": "outside lower center", "fontsize": 11, "columnspacing": 1}


def cell(ax: Axes, x: float, y: float, text: object, colour: str) -> None:
    ax.add_patch(Rectangle((x, y - 0.4), 1, 0.8, facecolor=(colour, 0.35), edgecolor=colour))
    ax.text(x + 0.5, y, str(text), **MIDDLE)


def panels(numbered: np.ndarray, packed: np.ndarray) -> None:
    """A matrix whose weights are numbered in order, as int16, and what `pack` made of it."""
    figure, ax = plt.subplots(figsize=(6, 5.2))
    inputs, colours = numbered.shape[1], ("C0", "C1", "C2")
    pairs = packed.view(np.int16).reshape(*packed.shape, 2)  # [panels, inputs, LANES / 2, 2]

    def weight(x: float, y: float, number: int) -> None:
        output, k = divmod(number, inputs)
        cell(ax, x, y, output, colours[k])

    ax.text(-2, -0.9, "In the checkpoint: one output after another", size=12, weight="bold")
    ax.text(-0.2, 0, "byte 0", ha="right", va="center", size=11)
    for place, number in enumerate(numbered.ravel()[:9]):
        weight(place, 0, number)
    ax.text(9.5, 0, "…", **MIDDLE)
    columns = {0: 0, 1: 2.2, 2: 4.4, -1: 7.6}  # the pairs that are drawn, and where
    for p, panel in enumerate(pairs):
        top = 2.1 + p * (inputs + 1.2)
        first, last = panel.min() // inputs, panel.max() // inputs
        ax.text(-2, top - 0.75, f"Panel {p}: outputs {first} to {last}", size=12, weight="bold")
        for k, row in enumerate(panel):
            byte = p * packed.strides[0] + k * packed.strides[1]
            ax.text(-0.2, top + k, f"byte {byte}", ha="right", va="center", size=11)
            for column, x in columns.items():
                weight(x, top + k, row[column, 0])
                weight(x + 1, top + k, row[column, 1])
                ax.add_patch(Rectangle((x, top + k - 0.4), 2, 0.8, fill=False, lw=1.5))
            ax.text(7, top + k, "…", **MIDDLE)
    ax.set(xlim=(-2, 10), ylim=(top + inputs - 0.4, -1.4))
    ax.set_axis_off()
    handles = [Patch(fc=(colours[k], 0.35), ec=colours[k], label=f"input {k}") for k in range(3)]
    handles.append(Patch(fill=False, lw=1.5, label="32 bits"))
    figure.legend(handles=handles, ncols=4, **LEGEND)
    lanes, (low, high) = 2 * packed.shape[2], pairs[0, 0, 0] // inputs
    figure.set_label(
        f"A checkpoint stores all the weights of one output together. A panel holds {lanes} "
        f"outputs, and has one row for each input. A row's weights stand in pairs, of which the "
        f"first is outputs {low} and {high}. The rows, and then the panels, follow one another."
    )


def prefill_tiles(tiles: list[np.ndarray], positions: np.ndarray, table: np.ndarray) -> None:
    """The scores [keys, queries] that `attend_many` took in, tile by tile. A block has 16 keys."""
    figure, ax = plt.subplots(figsize=(6, 6))
    count, start, shades = len(positions), 0, ListedColormap(["C7", "C4"])
    for number, scores in enumerate(tiles):
        seen, end = np.isfinite(scores[:, :count]), start + len(scores)
        ax.imshow(seen, shades, vmin=0, vmax=1, extent=(0, count, end, start), aspect="auto")
        ax.add_patch(Rectangle((0, start), count, len(scores), fill=False, lw=2))
        words = f"tile {number}: keys {start} to {end - 1}\n{1 - seen.mean():.0%} masked"
        ax.text(count + 3, (start + end) / 2, words, va="center", size=11)
        start = end
    stop = 16 * len(table)
    ax.add_patch(Rectangle((0, start), count, stop - start, fill=False, ls=":"))
    ax.text(count / 2, (start + stop) / 2, "later keys: never read", **MIDDLE)
    for index, block in enumerate(table):
        colour = "C1" if 16 * index < start else "C7"
        ax.add_patch(Rectangle((-17, 16 * index), 13, 16, fc=(colour, 0.35), ec=colour))
        ax.text(-10.5, 16 * index + 8.5, str(block), **MIDDLE)
    ax.text(-10.5, -14, "block\ntable", **MIDDLE)
    heading = f"{count} queries, one in each lane:\npositions {positions[0]} to {positions[-1]}"
    ax.text(count / 2, -14, heading, **MIDDLE)
    ax.add_patch(Rectangle((0, stop + 8), count, 16, fc=("C2", 0.35), ec="C2"))
    ax.text(count / 2, stop + 16.5, "best, total, mixed", family="monospace", **MIDDLE)
    ax.text(count + 3, stop + 16.5, "all that outlives a tile", va="center", size=11)
    ax.set(xlim=(-18, count + 48), ylim=(stop + 26, -26))
    ax.set_axis_off()
    handles = [Patch(fc="C4", label="a score"), Patch(fc="C7", label="masked: in its future")]
    figure.legend(handles=handles, ncols=2, **LEGEND)
    figure.set_label(
        f"The {count} queries at positions {positions[0]} to {positions[-1]} meet {start} keys in "
        f"{len(tiles)} tiles, fetched through the block table. Only the tiles that reach the "
        "queries' own positions are masked, along a diagonal. Later keys are never read."
    )


def overlap(runs: dict[str, list[Call]], steps: range) -> None:
    """What the host did for those steps of each run, and when each step was in flight."""
    figure, axes = plt.subplots(len(runs), figsize=(6, 6.4))
    rows, orders = ["plan", "launch", "draw", "read", "update"], []
    for ax, (title, calls) in zip(axes, runs.items(), strict=True):
        zero = min(start for _, step, start, _ in calls if step in steps)
        spans = {(name, step): (1e3 * (a - zero), 1e3 * (b - zero)) for name, step, a, b in calls}
        for step in steps:
            colour = f"C{step - steps[0]}"
            for row, name in enumerate(rows):
                start, end = spans[name, step]
                ax.barh(row, end - start, 0.7, start, color=colour, ec=colour)
                ax.annotate(str(step), (end, row), (3, -4), textcoords="offset points", size=11)
            launched, read = spans["launch", step][0], spans["read", step][0]
            y = len(rows) + 0.3 + (step - steps[0]) % 2 * 0.9
            ax.barh(y, read - launched, 0.8, launched, color=(colour, 0.35), ec=colour)
            ax.text((launched + read) / 2, y, f"step {step}", **MIDDLE)
            if step + 1 in steps and read < (following := spans["launch", step + 1][0]):
                ax.axvspan(read, following, color="0.85", zorder=0)
        ax.axhline(len(rows) - 0.4, color="0.5", lw=0.8)
        ax.set_yticks([*range(len(rows)), len(rows) + 0.75], [*rows, "in flight"])
        ax.set_ylim(len(rows) + 1.8, -0.6)
        ax.set_title(title, size=12, weight="bold", loc="left")
        ax.tick_params(labelsize=11)
        order = [f"{name} {step}" for name, step, _, _ in calls if step in steps]
        orders.append(f"{title}: {', '.join(order)}.")
    axes[-1].set_xlabel("time on this CPU (ms)", size=11)
    figure.legend(handles=[Patch(fc="0.85", label="nothing in flight: a GPU would idle")], **LEGEND)
    figure.set_label(" ".join(["Two timelines of the host's calls.", *orders]))
