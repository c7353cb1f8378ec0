"""A fair measurement: warm up first, and never send the same prompts twice.

The first requests pay for compiling kernels and touching the weights. Repeated prompts would be
answered from the prefix cache, and look faster than any real traffic.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from .report import Run
from .workloads import AT_ONCE, Load, Workload


class Driver(Protocol):
    def run(self, workload: Workload, load: Load = AT_ONCE, seed: int = 0) -> Run: ...


def warm_up(driver: Driver, workload: Workload, seed: int = 0) -> None:
    """A few short answers to other prompts. If none succeeds, there is nothing to measure."""
    tokens = min(workload.output_len[0], 8)
    few = replace(workload, num_requests=min(workload.num_requests, 4), output_len=(tokens, tokens))
    run = driver.run(few, seed=seed + 2**32)
    if not run.completed:
        raise ValueError(f"the warm-up failed: {next(iter(run.failures))}")


def benchmark(
    driver: Driver, workload: Workload, loads: Iterable[Load] = (AT_ONCE,), seed: int = 0
) -> list[Run]:
    """Warm up, then make one run at each load, with the seeds `seed`, `seed + 1` and so on."""
    warm_up(driver, workload, seed)
    return [driver.run(workload, load, seed + i) for i, load in enumerate(loads)]
