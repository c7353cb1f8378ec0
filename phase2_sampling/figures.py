"""The lesson's pictures. Each function takes plain data and draws one figure."""

import textwrap
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike

SHOWN = 7  # tokens with a bar of their own; the others share one


def distributions(
    title: str,
    tokens: Sequence[str],
    before: ArrayLike,
    after: Mapping[str, tuple[ArrayLike, str]],
) -> None:
    """A row for each setting: what it makes of the distribution `before`, and a text it wrote."""
    order = np.argsort(-np.asarray(before))

    def bars(probs: ArrayLike) -> list[float]:
        ranked = 100 * np.asarray(probs)[order]
        return [*ranked[:SHOWN], ranked[SHOWN:].sum()]

    labels = [ascii(tokens[i]) for i in order[:SHOWN]] + [f"other\n{len(order) - SHOWN}"]
    places = np.arange(SHOWN + 1)
    fig, axes = plt.subplots(
        len(after), 2, figsize=(10, 0.9 + 1.35 * len(after)), width_ratios=[3, 2], squeeze=False
    )
    tallest = max(max(bars(probs)) for probs in [before, *(p for p, _ in after.values())])
    for (ax, side), (name, (probs, text)) in zip(axes, after.items(), strict=True):
        ax.bar(places - 0.2, bars(before), 0.4, color="C7", label="before")
        ax.bar_label(ax.bar(places + 0.2, bars(probs), 0.4, label="after"), fmt="%.0f", size=8)
        ax.set_xticks(places, labels if ax is axes[-1, 0] else [""] * len(places))
        ax.set(ylim=(0, 1.2 * tallest), ylabel="probability (%)")
        ax.set_title(f"{name}: {np.count_nonzero(probs)} of {len(order)} tokens left", loc="left")
        # Wild settings draw stray bytes, which no font can show.
        plain = "".join(c if " " <= c <= "~" else " " if c == "\n" else "?" for c in text)
        wrapped = textwrap.fill("..." + plain, 46, max_lines=4, placeholder=" ...")
        side.text(0, 0.5, wrapped, va="center", family="monospace", size=9, parse_math=False)
        side.axis("off")
    axes[-1, 0].set_xlabel("next token")
    axes[0, 1].set_title("a text written with this setting", loc="left")
    fig.legend(*axes[0, 0].get_legend_handles_labels(), ncols=2, loc="outside lower right")
    fig.suptitle(title)
    plt.show()
