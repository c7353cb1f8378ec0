"""Who was late, and why: a mark for each request, in a panel for each kind."""

from collections import Counter

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from .lateness import Late, Reason
from .scenario import TARGETS, Request

# Okabe and Ito's colours, which colour-blind readers can tell apart, and a shape for each as well.
MARKS = {
    Reason.PREVIOUS_TURN: ("#E69F00", "s"),
    Reason.LONG_STEP: ("#CC79A7", "D"),
    Reason.QUEUED: ("#0072B2", "o"),
    Reason.SLOW_PREFILL: ("#009E73", "^"),
    Reason.PAUSED: ("#D55E00", "X"),
    Reason.SLOW_DECODE: ("#000000", "v"),
}
ON_TIME = "#777777", "|"


def finding(requests: list[Request], late: list[Late]) -> str:
    if not late:
        return f"All {len(requests)} requests were on time"
    ((reason, count),) = Counter(one.reason for one in late).most_common(1)
    return (
        f"{len(late)} of {len(requests)} requests were late\n"
        f"The commonest reason, for {count} of them: {reason.label}"
    )


def draw(requests: list[Request], late: list[Late]) -> Figure:
    figure = Figure(figsize=(6.4, 8), dpi=130, layout="constrained")
    panels = figure.subplots(len(TARGETS), sharex=True, sharey=True)
    missed = {one.request.name for one in late}
    for kind, panel in zip(TARGETS, panels, strict=True):
        ours = [request for request in requests if request.kind == kind]
        sent = [request.sent for request in ours if request.name not in missed]
        panel.scatter(sent, [0] * len(sent), color=ON_TIME[0], marker=ON_TIME[1])
        for reason, (colour, shape) in MARKS.items():
            group = [one for one in late if (one.request.kind, one.reason) == (kind, reason)]
            sent_late, by = [one.request.sent for one in group], [one.by for one in group]
            panel.scatter(sent_late, by, 24, color=colour, marker=shape, linewidths=0)
        panel.set_title(f"{kind}: {len(sent)} of {len(ours)} on time", loc="left")
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_yscale("symlog", linthresh=100)
    panel.set_ylim(-30, 2 * max([1000, *(one.by for one in late)]))
    for axis in panel.xaxis, panel.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.set_xlabel("Sent at (units of work)", size="large")
    panels[1].set_ylabel("Late by (units of work; log scale above 100)", size="large")
    keys = [key(ON_TIME, f"on time ({len(requests) - len(late)})")]
    for reason, count in Counter(one.reason for one in late).most_common():
        keys.append(key(MARKS[reason], f"{reason.label} ({count}): {reason.value}"))
    figure.legend(handles=keys, loc="outside lower left", frameon=False, fontsize=11)
    figure.suptitle(finding(requests, late), size="x-large")
    return figure


def key(mark: tuple[str, str], label: str) -> Line2D:
    return Line2D([], [], color=mark[0], marker=mark[1], linestyle="", label=label)
