"""Why each late request was late, from what the referee saw and not from what the engine says.

It saw when a request was sent and handed over, when each token came, and the ids and positions in
every forward call. So it can tell where the time went, but not what the engine was short of.
"""

import csv
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from .run import Answer, Run, Step
from .scenario import TARGETS, Request


class Reason(Enum):
    """The first four are for a late first token, and the others for a late last one."""

    PREVIOUS_TURN = "waited for the chat's previous answer"
    LONG_STEP = "was sent during a long step"
    QUEUED = "was left out of steps before its first token"
    SLOW_PREFILL = "its prompt's own steps took too long"
    PAUSED = "began in time, then had steps with no token"
    SLOW_DECODE = "began in time, but its steps were too long"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Late:
    request: Request
    reason: Reason
    by: float  # past the first deadline that it missed


def who_was_late(run: Run) -> list[Late]:
    """Of a run in which every answer is complete."""
    late = []
    for answer in run.answers.values():
        request = answer.request
        if (by := answer.times[0] - request.first_token_due) > 0:
            free = run.answers[request.follows].times[-1] if request.follows else 0
            late.append(Late(request, late_start(answer, free, run.steps), by))
        elif answer.late:
            by = answer.times[-1] - request.last_token_due
            late.append(Late(request, late_end(answer, by, run.steps), by))
    return late


def late_start(answer: Answer, free: float, steps: list[Step]) -> Reason:
    """The longest part of the wait for its first token. `free`: when its previous turn ended."""
    request, first = answer.request, answer.times[0]
    if free > request.first_token_due:
        return Reason.PREVIOUS_TURN  # it was late before the engine had heard of it
    ready = max(request.sent, free)
    prefill = sum(
        step.duration
        for step in steps
        if answer.handed_over < step.end <= first
        and (step.end == first or step.has_piece_of(answer.prompt))
    )
    parts = {
        Reason.PREVIOUS_TURN: ready - request.sent,
        Reason.LONG_STEP: answer.handed_over - ready,
        Reason.QUEUED: first - answer.handed_over - prefill,
        Reason.SLOW_PREFILL: prefill,
    }
    return max(parts, key=lambda reason: parts[reason])


def late_end(answer: Answer, by: float, steps: list[Step]) -> Reason:
    """Paused, if steps that gave it no token account for at least half of its lateness."""
    times = answer.times
    paused = sum(s.duration for s in steps if times[0] < s.end < times[-1] and s.end not in times)
    return Reason.PAUSED if paused >= by / 2 else Reason.SLOW_DECODE


def table(late: list[Late]) -> str:
    """A row for each reason that occurred, the commonest first."""
    if not late:
        return "Nobody was late."
    counts = Counter((one.reason, one.request.kind) for one in late)
    lines = [f"{'Late':<13}" + "".join(f"{kind:>9}" for kind in TARGETS)]
    for reason, _ in Counter(one.reason for one in late).most_common():
        cells = "".join(f"{counts[reason, kind]:>9}" for kind in TARGETS)
        lines.append(f"{reason.label:<13}{cells}  {reason.value}")
    return "\n".join(lines)


def write_list(late: list[Late], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "kind", "sent", "late_by", "reason"])
        for one in sorted(late, key=lambda one: one.request.sent):
            request = one.request
            writer.writerow([request.name, request.kind, request.sent, one.by, one.reason.label])
