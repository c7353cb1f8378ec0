"""The lesson's figures. Each takes plain data from a run and draws it."""

import matplotlib.pyplot as plt

Shapes = dict[str, list[int]]  # a tensor's name -> its shape


def key_map(stored: Shapes, ours: Shapes, links: list[tuple[str, str]], title: str) -> None:
    """Two columns of tensors, with an arrow from each stored one to the parameter it fills."""
    rows = max(len(stored), len(ours))
    _, ax = plt.subplots(figsize=(9.5, 0.9 + 0.23 * rows))
    heights = []
    for x, align, heading, shapes in (0, "right", "file", stored), (1, "left", "module", ours):
        heights.append({name: i * (rows - 1) / (len(shapes) - 1) for i, name in enumerate(shapes)})
        ax.text(x, -1.2, f"in the {heading}", ha=align, va="center", weight="bold")
        for name, shape in shapes.items():
            ax.text(x, heights[x][name], f"{name} {shape}", ha=align, va="center", size=9)
    for source, target in links:
        arrow = {"arrowstyle": "->", "color": "C0"}
        ax.annotate("", (1, heights[1][target]), (0, heights[0][source]), arrowprops=arrow)
    ax.set(xlim=(-4.4, 5.2), ylim=(rows - 0.5, -2), title=title)
    ax.axis("off")


def layer_errors(runs: dict[str, list[float]], title: str) -> None:
    _, ax = plt.subplots()
    for (name, errors), style in zip(runs.items(), ("o-", "s--", "^:"), strict=False):
        ax.semilogy([max(error, 1e-9) for error in errors], style, markersize=4, label=name)
    ax.set(xlabel="layer", ylabel="relative error (log scale)", title=title)
    ax.locator_params(axis="x", integer=True)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def head_groups(heads: int, kv_heads: int) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(8, 2), sharey=True)
    for ax, count, name in zip(axes, (heads, kv_heads), ("multi-head", "grouped"), strict=True):
        group = heads // count
        for head in range(heads):
            shared = head // group * group + (group - 1) / 2
            ax.plot([head, shared], [1, 0], color="C7")
            ax.plot(head, 1, "o", color="C0", markersize=11)
            ax.plot(shared, 0, "s", color="C1", markersize=11)
        ax.set(xticks=[], xlim=(-1.5, heads + 0.5), ylim=(-0.3, 1.3))
        ax.set_xlabel(f"{name}: {count} KV heads")
        ax.set_yticks([0, 1], ["KV heads (cached)", "query heads"])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    figure.suptitle(f"In this model, {heads // kv_heads} query heads read each KV head")


def gqa_savings(sizes: dict[str, tuple[int, int]]) -> None:
    """`sizes` holds each model's cache bytes for one token, without grouping and with it."""
    _, ax = plt.subplots(figsize=(8, 2.8))
    for column, label in enumerate(("a KV head for every query head", "grouped, as published")):
        places = [row + 0.4 * column - 0.2 for row in range(len(sizes))]
        kib = [pair[column] / 1024 for pair in sizes.values()]
        ax.bar_label(ax.barh(places, kib, height=0.38, label=label), padding=3)
    ax.set_yticks(range(len(sizes)), list(sizes))
    ax.invert_yaxis()
    ax.margins(x=0.1)
    factors = " and ".join(f"{before / after:g}" for before, after in sizes.values())
    ax.set(xlabel="KV cache for one token in 16 bits (KiB)")
    ax.set_title(f"Grouping lets {factors} times as many tokens fit in the same memory")
    ax.legend(loc="upper right")


def number_formats(formats: dict[str, tuple[int, int]]) -> None:
    """`formats` holds each type's bits of exponent and bits of fraction."""
    _, ax = plt.subplots(figsize=(8, 2.3))
    exponents, fractions = (list(bits) for bits in zip(*formats.values(), strict=True))
    parts = [
        ("sign", [1] * len(formats), [0] * len(formats), "C7"),
        ("exponent: the range", exponents, [1] * len(formats), "C1"),
        ("fraction: the digits", fractions, [1 + bits for bits in exponents], "C4"),
    ]
    for label, widths, starts, colour in parts:
        bars = ax.barh(list(formats), widths, left=starts, color=colour, label=label)
        ax.bar_label(bars, label_type="center")
    ax.invert_yaxis()
    ax.set(xlabel="bits", xticks=range(0, 33, 8))
    ax.set_title("To fit in 16 bits, bfloat16 gives up digits, and float16 gives up range too")
    ax.legend(loc="lower right")
