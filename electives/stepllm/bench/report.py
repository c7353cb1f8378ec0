"""From timestamps to figures.

    sent          first token    token     token     finished
     |----- TTFT -----|--- ITL ---|-- ITL --|-- ITL --|
     |------------------- total latency --------------|

TTFT is the time to the first token, and ITL the inter-token latency. TPOT, the time per output
token, is one request's average after its first token, so it hides a stall that ITL shows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .workloads import Load, Workload

PERCENTILES = 50, 95, 99
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "total": "total"}


def percentile(values: Sequence[float], p: float) -> float:
    """The value that is `p` percent of the way from the first to the last of the sorted values.

    A position that falls between two of them is interpolated linearly, as NumPy does.
    """
    if not values or not 0 <= p <= 100:
        raise ValueError(f"need some values and a p from 0 to 100, got {len(values)} and {p}")
    ordered = sorted(values)
    position = (len(ordered) - 1) * p / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


@dataclass
class Timing:
    """What happened to one request. Times are seconds since the run began."""

    prompt_tokens: int
    max_tokens: int
    sent: float
    chunk_times: list[float] = field(default_factory=list)  # when each piece of the answer came
    finished: float = 0.0
    output_tokens: int = 0  # as the engine counted them: a piece may hold several
    cached_tokens: int | None = None
    error: str | None = None

    @property
    def failure(self) -> str | None:
        """An answer that ends early has skipped work, and must not pass for a fast one."""
        if self.error is None and self.output_tokens < self.max_tokens:
            return "the answer was too short: the context is full, or ignore_eos was not obeyed"
        return self.error


@dataclass
class Run:
    """One workload at one load. Failed requests count towards its duration, and nothing else."""

    workload: Workload
    load: Load
    seed: int
    timings: list[Timing]
    kv_utilization: float | None = None  # these two are known only in process
    preemptions: int | None = None

    @property
    def completed(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.failure is None]

    @property
    def failures(self) -> Counter[str]:
        return Counter(timing.failure for timing in self.timings if timing.failure is not None)

    @property
    def seconds(self) -> float:
        return max(timing.finished for timing in self.timings)

    @property
    def throughput(self) -> float:
        """Output tokens per second, prefill included. Extra tokens earn nothing."""
        return sum(timing.max_tokens for timing in self.completed) / self.seconds

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of prompt tokens that came from the prefix cache, if the engine says."""
        known = [timing for timing in self.completed if timing.cached_tokens is not None]
        hits = sum(timing.cached_tokens or 0 for timing in known)
        return hits / sum(timing.prompt_tokens for timing in known) if known else None

    def latencies(self) -> dict[str, list[float]]:
        """Every measurement, in seconds: one per gap for "itl", one per request for the others."""
        done = self.completed
        streamed = [t for t in done if len(t.chunk_times) > 1 and t.output_tokens > 1]
        return {
            "ttft": [t.chunk_times[0] - t.sent for t in done],
            "tpot": [(t.finished - t.chunk_times[0]) / (t.output_tokens - 1) for t in streamed],
            "itl": [b - a for t in streamed for a, b in itertools.pairwise(t.chunk_times)],
            "total": [t.finished - t.sent for t in done],
        }

    def summary(self) -> dict[str, Any]:
        return {
            "completed": len(self.completed),
            "failed": self.failures.total(),
            "seconds": self.seconds,
            "output_tokens": sum(timing.max_tokens for timing in self.completed),
            "output_tokens_per_second": self.throughput,
            "requests_per_second": len(self.completed) / self.seconds,
            "cache_hit_rate": self.cache_hit_rate,
        } | {
            name: {f"p{p}": percentile(values, p) if values else None for p in PERCENTILES}
            for name, values in self.latencies().items()
        }


def table(runs: Sequence[Run]) -> str:
    """A column for each run, and under them the reason for every failure."""
    columns = [column(run) for run in runs]
    widths = [max(map(len, cells.values())) + 3 for cells in columns]
    lines = [
        f"{row:<17}" + "".join(c[row].rjust(w) for c, w in zip(columns, widths, strict=True))
        for row in columns[0]
    ]
    lines += [f"{n} failed at {r.load}: {why}" for r in runs for why, n in r.failures.items()]
    return "\n".join(lines)


def column(run: Run) -> dict[str, str]:
    summary = run.summary()
    cells = {
        "workload": run.workload.name,
        "load": str(run.load),
        "completed": cell(summary["completed"], ","),
        "failed": cell(summary["failed"], ","),
        "seconds": cell(run.seconds, ",.2f"),
        "output tokens": cell(summary["output_tokens"], ","),
        "output tokens/s": cell(run.throughput, ",.1f"),
        "requests/s": cell(summary["requests_per_second"], ",.2f"),
    }
    for name, label in LATENCIES.items():
        for p, seconds in summary[name].items():
            cells[f"{label} {p} (ms)"] = cell(seconds and seconds * 1000, ",.1f")
    return cells | {
        "prefix cache hits": cell(run.cache_hit_rate, ".1%"),
        "KV utilisation": cell(run.kv_utilization, ".1%"),
        "preemptions": cell(run.preemptions, ","),
    }


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
