"""The lesson's figures. Each takes plain data from a run and draws it."""

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

Step = dict[str, int]  # request id -> a number of tokens


def spans(steps: list[Step]) -> dict[str, tuple[int, int]]:
    """For each request, its first step and the one after its last."""
    found: dict[str, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for name in step:
            found[name] = (found[name][0] if name in found else number), number + 1
    return found


def timelines(static: list[Step], continuous: list[Step], slots: int) -> None:
    figure, axes = plt.subplots(2, sharex=True, figsize=(8, 4.2))
    for ax, name, steps in zip(axes, ("static", "continuous"), (static, continuous), strict=True):
        ax.barh(range(1, slots + 1), len(steps), color="0.9")
        free_from = [0] * slots
        for number, (start, end) in enumerate(spans(steps).values()):
            slot = next(slot for slot in range(slots) if free_from[slot] <= start)
            free_from[slot] = end
            ax.barh(slot + 1, end - start, left=start, color=f"C{(1, 4, 5)[number % 3]}", ec="w")
            ax.text((start + end) / 2, slot + 1, str(number), ha="center", va="center", size=8)
        busy = sum(map(len, steps)) / (len(steps) * slots)
        ax.set_title(f"{name}: {len(steps)} steps, slots {busy:.0%} busy", loc="left", size=10)
        ax.set(ylabel="slot", yticks=range(1, slots + 1), ylim=(slots + 0.5, 0.5))
    axes[1].set_xlabel("step (forward calls); each bar is one request")
    axes[1].legend(handles=[Patch(color="0.9", label="idle")], loc="lower right")
    ratio = len(static) / len(continuous)
    figure.suptitle(f"On the same slots, static batching needs {ratio:.1f} times as many steps")


def gaps(runs: dict[str, list[float]]) -> None:
    """`runs` holds the seconds that a running request waited for each of its tokens."""
    figure, axes = plt.subplots(1, len(runs), sharey=True)
    for number, (ax, (name, seconds)) in enumerate(zip(axes, runs.items(), strict=True)):
        ax.bar(range(2, len(seconds) + 2), [s * 1000 for s in seconds], color=f"C{number}")
        ax.set(title=name, xlabel="token of a running answer")
    axes[0].set_ylabel("gap since the previous token (ms)")
    before, after = (max(seconds) * 1000 for seconds in runs.values())
    figure.suptitle(f"Chunking takes the worst gap from {before:.0f} ms to {after:.0f} ms")


def tradeoff(budgets: list[int], worst_gaps: list[float], first_tokens: list[float]) -> None:
    _, ax = plt.subplots()
    ax.plot(budgets, [s * 1000 for s in first_tokens], "s-", label="long prompt: first token")
    ax.plot(budgets, [s * 1000 for s in worst_gaps], "o--", label="running answers: worst gap")
    ax.set_xscale("log", base=2)
    ax.set_xticks(budgets, [str(budget) for budget in budgets])
    ax.set(xlabel="step budget (tokens)", ylabel="wait (ms)", ylim=(0, None))
    best = budgets[first_tokens.index(min(first_tokens))]
    ax.set_title(f"Small budgets shorten the gaps; the long prompt is served soonest at {best}")
    ax.legend()


def preemption(
    computed: list[Step], cached: list[Step], preempted: list[list[str]], capacity: int
) -> None:
    """Who holds the cache in each step, above what each request computed."""
    names, steps = list(spans(computed)), range(1, len(computed) + 1)
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 4.8), height_ratios=(3, 2))
    base = [0] * len(cached)
    for row, name in enumerate(names):
        held = [step.get(name, 0) for step in cached]
        top.bar(steps, held, bottom=base, width=0.9, color=f"C{row}", label=name)
        base = [below + tokens for below, tokens in zip(base, held, strict=True)]
        for number, step, victims in zip(steps, computed, preempted, strict=True):
            if name in step:
                bottom.bar(number, 0.6, bottom=row - 0.3, width=0.9, color=f"C{row}", alpha=0.5)
            if step.get(name, 0) > 1:
                bottom.text(number, row, str(step[name]), ha="center", va="center", size=8)
            if name in victims:
                bottom.plot(number, row, "kx")
    top.axhline(capacity, color="k", linestyle="--", linewidth=1, label="capacity")
    top.set_ylabel("cache held (tokens)")
    top.legend(loc="upper left", bbox_to_anchor=(1, 1))
    bottom.set_yticks(range(len(names)), names)
    bottom.set(ylabel="request", xlabel="step; x: preempted; numbers: tokens computed, if above 1")
    figure.suptitle("When the cache is full, the newest request steps aside and catches up later")
