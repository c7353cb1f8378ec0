"""The lesson's diagrams. Each draws a structure that the engine has built."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

if TYPE_CHECKING:  # the lesson knows this package as plain `stepllm`
    from .stepllm.model.batch import Batch


def cell(ax: Axes, x: float, y: float, text: object, colour: str) -> None:
    ax.add_patch(Rectangle((x, y - 0.4), 1, 0.8, facecolor=(colour, 0.35), edgecolor=colour))
    ax.text(x + 0.5, y, str(text), ha="center", va="center", size=12)


def flat_batch(batch: Batch) -> None:
    """The chunks as a padded rectangle, and below it the same chunks end to end."""
    figure, ax = plt.subplots(figsize=(6, 4.4))
    token_ids, positions = batch.token_ids.tolist(), batch.positions.tolist()
    starts, names = batch.query_starts.tolist(), batch.request_ids
    widest, top = max(end - start for start, end in pairwise(starts)), len(names) + 1.3
    middle: dict[str, Any] = {"ha": "center", "va": "center", "size": 12}

    for number, (start, end) in enumerate(pairwise(starts)):
        colour, padding = f"C{2 * number}", ["pad"] * (widest - (end - start))
        for column, text in enumerate(token_ids[start:end] + padding):
            cell(ax, column, number, text, "C7" if text == "pad" else colour)
        ax.text((start + end) / 2, top - 0.7, names[number], weight="bold", **middle)
        for row in range(start, end):
            cell(ax, row, top, token_ids[row], colour)
            cell(ax, row, top + 1, positions[row], colour)
    for start in starts:
        ax.plot([start, start], [top - 0.9, top + 1.7], color="k")
        ax.text(start, top + 2, str(start), **middle)
    for row in batch.logit_rows.tolist():
        arrow = {"arrowstyle": "<-"}
        ax.annotate(
            str(row), (row + 0.5, top + 1.4), (row + 0.5, top + 3), arrowprops=arrow, **middle
        )

    fields = ["token_ids", "positions", "query_starts", "logit_rows"]
    rows = [*range(len(names)), *(top + number for number in range(len(fields)))]
    ax.set_yticks(rows, [*names, *fields], size=12)
    padded, flat = widest * len(names), len(token_ids)
    ax.text(0, -0.7, f"As a rectangle: {padded} rows to compute", size=12, weight="bold")
    ax.text(0, top - 1.2, f"As a flat batch: {flat} rows", size=12, weight="bold")
    ax.set(xlim=(-0.2, flat + 0.2), ylim=(top + 3.4, -1.2), xticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    figure.set_label(
        f"The chunks of {' and '.join(names)} take {padded} rows as a padded rectangle, and {flat} "
        f"laid end to end. The flat batch has the positions {positions}. It is cut at {starts}, "
        f"and logits are wanted for rows {batch.logit_rows.tolist()}."
    )
