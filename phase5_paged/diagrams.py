"""The lesson's diagrams. Each draws a structure that the engine has built."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

MIDDLE: dict[str, Any] = {"ha": "center", "va": "center", "size": 11}


def cell(ax: Axes, x: float, y: float, text: object, colour: str, lit: bool = False) -> None:
    ax.add_patch(Rectangle((x, y - 0.4), 1, 0.8, facecolor=(colour, 0.35), edgecolor=colour))
    ax.text(x + 0.5, y, str(text), weight="bold" if lit else "normal", **MIDDLE)
    if lit:
        ax.add_patch(Rectangle((x, y - 0.4), 1, 0.8, fill=False, linewidth=2.5, zorder=3))


def block_table(table: list[int], slots: list[int], size: int, blocks: int, position: int) -> None:
    """A request's positions, its table, and the slots of the pool. One position is followed."""
    figure, ax = plt.subplots(figsize=(6.4, 1.2 + 0.45 * blocks))
    table_x, pool_x = size + 1, size + 5  # where the second and third columns begin
    colours = {block: f"C{index}" for index, block in enumerate(table)}
    for index, block in enumerate(table):
        for offset in range(size):
            p = index * size + offset
            text, colour = (str(p), colours[block]) if p < len(slots) else ("", "C7")
            cell(ax, offset, index, text, colour, p == position)
        lit = index == position // size
        cell(ax, table_x, index, block, colours[block], lit)
        arrow = {"arrowstyle": "->", "linewidth": 2 if lit else 1}
        ax.annotate("", (table_x, index), (size, index), arrowprops=arrow)
        ax.annotate("", (pool_x, block), (table_x + 1, index), arrowprops=arrow)
    for slot in range(blocks * size):
        block, offset = divmod(slot, size)
        colour = colours[block] if slot in slots else "C7"
        cell(ax, pool_x + offset, block, slot, colour, slot == slots[position])

    headings = {size / 2: "positions", table_x + 0.5: "block table", pool_x + size / 2: "slots"}
    for x, heading in headings.items():
        ax.text(x, -0.9, heading, weight="bold", **MIDDLE)
    ax.set_yticks(range(blocks), [f"block {block}" for block in range(blocks)], size=11)
    ax.yaxis.tick_right()
    ax.set(xlim=(-0.1, pool_x + size + 0.1), ylim=(blocks - 0.5, -1.3), xticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    block, offset = divmod(slots[position], size)
    title = f"Position {position} lies in slot {block} × {size} + {offset} = {slots[position]}"
    ax.set_title(title, size=12)
    figure.set_label(
        f"A request's {len(slots)} positions are cut into rows of {size}. Its block table, "
        f"{table}, sends each row to a block of the pool. {title}."
    )
