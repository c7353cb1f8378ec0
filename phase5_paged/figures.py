"""The lesson's figures. Each takes plain data from a run and draws it."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

STATES = {"free": "0.93", "one user": "C4", "shared": "C1", "free, still findable": "C6"}


@dataclass
class Snapshot:
    """The block pool after one step."""

    contents: list[str]  # of each block, one character for each token
    tables: dict[str, list[int]]
    ref_counts: dict[int, int]
    findable: set[int]
    evicted: set[int]
    copies: list[tuple[int, int]]


def pool(snapshots: list[Snapshot], title: str) -> None:
    """A row of blocks for each step, with the block tables beside it."""
    blocks, rows = len(snapshots[0].contents), len(snapshots)
    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.66 * rows))
    for row, snapshot in enumerate(snapshots):
        for block in range(blocks):
            draw_block(ax, snapshot, block, row)
        for source, target in snapshot.copies:
            arrow = {"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (target, row - 0.3), (source, row - 0.7), arrowprops=arrow)
        tables = "\n".join(f"{name:3} {table}" for name, table in snapshot.tables.items())
        ax.text(blocks - 0.35, row, tables, va="center", family="monospace", size=9)
    ax.set_xticks([*range(blocks), blocks + 0.3], [*map(str, range(blocks)), "block tables"])
    ax.set_yticks(range(rows), [f"after step {row + 1}" for row in range(rows)])
    ax.set(xlim=(-0.55, blocks * 1.3), ylim=(rows - 0.5, -0.5), title=title)
    ax.set_xlabel("block of the pool (a letter is a prompt token, a dot a generated one)")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    handles = [Patch(color=colour, label=state) for state, colour in STATES.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def draw_block(ax: Axes, snapshot: Snapshot, block: int, row: int) -> None:
    users = snapshot.ref_counts.get(block, 0)
    unused = "free, still findable" if block in snapshot.findable else "free"
    state = {0: unused, 1: "one user"}.get(users, "shared")
    ax.add_patch(Rectangle((block - 0.46, row - 0.3), 0.92, 0.6, facecolor=STATES[state]))
    if state != "free":
        text = snapshot.contents[block]
        ax.text(block, row - 0.1, text, ha="center", va="center", family="monospace", size=11)
        ax.text(block, row + 0.18, f"count {users}", ha="center", va="center", size=7.5)
    if block in snapshot.evicted:
        ax.add_patch(Rectangle((block - 0.46, row - 0.3), 0.92, 0.6, fill=False, linewidth=1.5))
        ax.text(block, row - 0.33, "eviction", ha="center", va="bottom", size=8)


def utilisation(block_sizes: list[int], used: list[float], running: list[float]) -> None:
    figure, (left, right) = plt.subplots(1, 2)
    labels = [str(size) for size in block_sizes]
    left.bar_label(left.bar(labels, [share * 100 for share in used]), fmt="%.0f")
    left.set(xlabel="block size (tokens)", ylabel="utilisation (%)", ylim=(0, 108))
    right.bar_label(right.bar(labels, running, color="C1"), fmt="%.1f")
    right.set(xlabel="block size (tokens)", ylabel="requests in a step (mean)")
    right.margins(y=0.1)
    figure.suptitle("Smaller blocks waste less, so more requests fit in the same memory")


def forks(counts: list[int], separate: list[int], shared: list[int]) -> None:
    _, ax = plt.subplots()
    ax.plot(counts, separate, "s-", label="separate requests")
    ax.plot(counts, shared, "o--", label="one request with n samples")
    ax.set(xlabel="answers to one prompt", ylabel="peak cache (tokens)", xticks=counts)
    ax.set_ylim(bottom=0)
    saved = 1 - shared[-1] / separate[-1]
    ax.set_title(f"Sharing the prompt saves {saved:.0%} of the cache at n = {counts[-1]}")
    ax.legend()


def swap_or_recompute(lengths: list[int], recompute: list[float], swap: list[float]) -> None:
    _, ax = plt.subplots()
    ax.loglog(lengths, [s * 1000 for s in recompute], "s-", label="compute again")
    ax.loglog(lengths, [s * 1000 for s in swap], "o--", label="swap out and in")
    ax.set_xticks(lengths, [str(length) for length in lengths])
    ax.set_xticks([], minor=True)
    ax.set(xlabel="tokens in the evicted request", ylabel="time (ms, log scale)")
    ratio = recompute[-1] / swap[-1]
    ax.set_title(
        f"At {lengths[-1]} tokens, recomputing takes {ratio:.0f} times as long on this CPU"
    )
    ax.legend()
