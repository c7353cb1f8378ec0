"""The engine counts its own work. Counts are the same on every machine, which seconds are not."""

import time
from dataclasses import dataclass

from .plan import Plan
from .request import Request
from .scheduler import Scheduler


@dataclass
class Stats:
    """Totals since the engine was built."""

    forward_calls: int = 0
    computed_tokens: int = 0  # rows that went through the model, wasted ones included
    generated_tokens: int = 0
    peak_kv_tokens: int = 0  # the most cache that was reserved at once
    kv_used_sum: int = 0  # these two add up over steps
    kv_reserved_sum: int = 0

    @property
    def kv_utilization(self) -> float:
        """The share of reserved cache that held a real token, across all steps."""
        return self.kv_used_sum / max(self.kv_reserved_sum, 1)

    def add_step(self, step: "StepTrace") -> None:
        self.forward_calls += 1
        self.computed_tokens += sum(step.computed.values())
        self.generated_tokens += sum(step.generated.values())
        self.peak_kv_tokens = max(self.peak_kv_tokens, step.kv_reserved)
        self.kv_used_sum += step.kv_used
        self.kv_reserved_sum += step.kv_reserved


@dataclass
class StepTrace:
    """One forward call, as `LLM(trace=True)` records it."""

    seconds: float
    computed: dict[str, int]  # request id -> how many of its tokens went through the model
    generated: dict[str, int]  # request id -> how many tokens it gained
    kv_used: int  # tokens in the cache
    kv_reserved: int  # tokens it had set room aside for


class Tracer:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.stats = scheduler, Stats()
        self.steps: list[StepTrace] = []

    def record(self, plan: Plan, gained: list[Request]) -> None:
        held = sum(request.num_computed_tokens for request in self.scheduler.running)
        step = StepTrace(
            seconds=time.perf_counter() - plan.started,
            computed={chunk.request.request_id: len(chunk.token_ids) for chunk in plan.chunks},
            generated={request.request_id: 1 for request in gained},
            kv_used=held,
            kv_reserved=held,  # a request's tensors are just as long as its tokens
        )
        self.stats.add_step(step)
        if self.scheduler.config.trace:
            self.steps.append(step)
