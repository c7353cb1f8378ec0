"""The lesson's pictures. Each function takes plain data and draws one figure."""

from collections.abc import Sequence

import matplotlib.pyplot as plt


def staircase(computed: Sequence[int]) -> None:
    """One row per forward call and one box per token, given how many each call computed."""
    _, ax = plt.subplots()
    seen = [0, *computed[:-1]]
    for colour, label, spans in (
        ("C0", "computed for the first time", zip(seen, computed, strict=True)),
        ("C1", "computed again", ((0, end) for end in seen)),
    ):
        cells = [(i, call) for call, span in enumerate(spans, 1) for i in range(*span)]
        left, calls = [i - 0.45 for i, _ in cells], [call for _, call in cells]
        ax.barh(calls, 0.9, left=left, height=0.85, color=colour, label=label)
    ax.invert_yaxis()
    ax.locator_params(integer=True)
    ax.set(xlabel="token position", ylabel="forward call")
    ax.set_title(f"{sum(seen)} of the {sum(computed)} computed tokens had been computed before")
    ax.legend(loc="upper right")
    plt.show()


def growth(lengths: Sequence[int], computed: Sequence[int], seconds: Sequence[float]) -> None:
    """The work and the time for one new token, against the length of the sequence."""
    fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2))
    left.plot(lengths, computed, "o-", color="C1")
    left.set(ylabel="tokens computed per new token")
    right.plot(lengths, [1000 * s for s in seconds], "o-", color="C0")
    middle = len(lengths) // 2
    slope = 1000 * (seconds[middle] - seconds[0]) / (lengths[middle] - lengths[0])
    label = f"straight on from lengths {lengths[0]} and {lengths[middle]}"
    right.axline((lengths[0], 1000 * seconds[0]), slope=slope, ls="--", color="0.4", label=label)
    right.set(ylabel="time per new token (ms)")
    right.legend(loc="upper left")
    for ax in left, right:
        ax.set(xlabel="length so far (tokens)", xlim=(0, None), ylim=(0, None))
    fig.suptitle(
        f"From length {lengths[0]} to {lengths[-1]:,}, a token takes "
        f"{computed[-1] / computed[0]:.0f} times the work "
        f"and {seconds[-1] / seconds[0]:.0f} times as long"
    )
    plt.show()
