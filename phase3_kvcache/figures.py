"""The lesson's pictures. Each function takes plain data and draws one figure."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch


def legend(ax: Axes, colours: Mapping[str, str]) -> None:
    handles = [Patch(color=colour, label=label) for label, colour in colours.items()]
    ax.figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def staircases(prompt_length: int, recomputed: Sequence[int], cached: Sequence[int]) -> None:
    """One row per forward call and one box per token, given how many each call computed."""
    fig, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True)
    for ax, name, counts in (axes[0], "Without", recomputed), (axes[1], "With", cached):
        for call, count in enumerate(counts):
            length = prompt_length + call
            new = length - 1 if call else 0
            colours = ["C7" if i < length - count else "C1" for i in range(new)]
            colours += ["C0"] * (length - new)
            left = [i - 0.45 for i in range(length)]
            ax.barh(call + 1, 0.9, left=left, height=0.85, color=colours)
        ax.locator_params(integer=True)
        ax.set(xlabel="token position", title=f"{name} a cache: {sum(counts)} tokens computed")
    axes[0].invert_yaxis()
    axes[0].set_ylabel("forward call")
    legend(axes[0], {"computed": "C0", "computed again": "C1", "read from the cache": "C7"})
    fig.suptitle("With a cache, each token is computed once")
    plt.show()


def step_times(
    lengths: Sequence[int], recomputed: Sequence[float], cached: Sequence[float]
) -> None:
    """The seconds that one new token takes, against the length of the sequence."""
    _, ax = plt.subplots()
    ax.plot(lengths, [1000 * s for s in recomputed], "s-", color="C1", label="recomputed")
    ax.plot(lengths, [1000 * s for s in cached], "o-", color="C0", label="cached")
    ax.set(xlabel="length so far (tokens)", ylabel="time per new token (ms, log)", yscale="log")
    ratio = recomputed[-1] / cached[-1]
    ax.set_title(f"At {lengths[-1]:,} tokens, a cached step is {ratio:.0f} times as fast")
    ax.legend()
    plt.show()


def cache_sizes(bytes_per_token: Mapping[str, int], length: int) -> None:
    """The cache of one request of that length, for each model."""
    _, ax = plt.subplots(figsize=(8, 2.8))
    sizes = [size * length / 2**20 for size in bytes_per_token.values()]
    labels = [
        f"{total:,.0f} MiB ({size / 1024:g} KiB per token)"
        for total, size in zip(sizes, bytes_per_token.values(), strict=True)
    ]
    ax.bar_label(ax.barh(list(bytes_per_token), sizes), labels, padding=4)
    ax.invert_yaxis()
    ax.set(xlabel="KV cache at 16 bits per number (MiB)", xlim=(0, 1.6 * max(sizes)))
    ax.set_title(f"One request of {length:,} tokens holds up to {max(sizes) / 1024:.1f} GiB")
    plt.show()


def batch_rows(
    prompts: Sequence[int], width: int, decodes: Sequence[int], total_decodes: int
) -> None:
    """A static batch: prompts padded to `width`, then each row's useful and idle decode calls."""
    fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, width_ratios=[1, 2])
    rows = range(len(prompts))
    left.barh(rows, prompts, color="C0")
    left.barh(rows, [width - n for n in prompts], left=prompts, color="C1")
    left.set(xlabel="tokens in the prefill call", ylabel="request")
    left.set_yticks(rows)
    left.invert_yaxis()
    right.barh(rows, decodes, color="C0")
    right.barh(rows, [total_decodes - n for n in decodes], left=decodes, color="C7")
    right.set(xlabel="decode calls")
    legend(left, {"useful": "C0", "padding": "C1", "idle slot": "C7"})
    padding = 1 - sum(prompts) / (width * len(rows))
    idle = 1 - sum(decodes) / (total_decodes * len(rows))
    fig.suptitle(f"{padding:.0%} of the prefill is padding, and {idle:.0%} of the decoding is idle")
    plt.show()


def reservation(used: Sequence[int], reserved: Sequence[int]) -> None:
    """The cache that is set aside and the cache that holds tokens, at each forward call."""
    _, ax = plt.subplots(figsize=(8, 2.8))
    calls = range(1, len(used) + 1)
    ax.fill_between(calls, reserved, color="C7", step="mid")
    ax.fill_between(calls, used, color="C0", step="mid")
    ax.set(xlabel="forward call", ylabel="KV cache (tokens)")
    ax.margins(0)
    ax.set_title(f"{sum(used) / sum(reserved):.0%} of the reserved cache holds a token")
    legend(ax, {"in use": "C0", "reserved but empty": "C7"})
    plt.show()
