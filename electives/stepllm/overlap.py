"""Overlap: launch step N+1 before reading step N, so that the GPU need not wait for Python.

    host:  draw N | schedule and launch N+1 | read N | update N | draw N+1 | ...
    GPU:   ... forward N ...................| draw N | forward N+1 ........| draw N+1 | ...

Only the forward call runs ahead. A step's tokens are drawn once the host knows all those before
them, so seeds and penalties work as they always have.
"""

from .runner import Flight, Runner
from .scheduling.lookahead import catch_up, must_wait, schedule_ahead
from .scheduling.plan import Plan
from .scheduling.request import Request, Sample, Scores
from .scheduling.scheduler import Scheduler
from .scheduling.stats import Stats


class Overlap:
    def __init__(self, scheduler: Scheduler, runner: Runner, stats: Stats) -> None:
        self.scheduler, self.runner, self.stats = scheduler, runner, stats
        self.flight: Flight | None = None  # the forward call that has been launched and not read

    def begin(self) -> Plan:
        """The step whose turn it is. Usually the last call of `finish` has launched it."""
        if self.flight is None:
            self.flight = self.runner.launch(self.scheduler.schedule())
        plan = catch_up(self.scheduler, self.flight.plan)
        if len(plan.chunks) < len(self.flight.plan.chunks):
            self.stats.discard(self.flight.plan.num_tokens - plan.num_tokens)
        self.scheduler.advance(plan)
        return plan

    def finish(self, plan: Plan) -> list[tuple[Request, Sample | Scores]]:
        """Launch the step after it if we can, and only then read its results."""
        flight, self.flight = self.flight, None
        assert flight is not None
        staying = {r for chunk in plan.chunks for r in (chunk.request, *chunk.request.forks)}
        if must_wait(flight.plan):
            return [(r, result) for r, result in self.runner.collect(flight) if r in staying]
        requests, tokens = self.runner.draw(flight)
        rows = {request: row for row, request in enumerate(requests) if request in staying}
        ahead = schedule_ahead(self.scheduler, rows)
        if ahead.chunks:
            self.flight = self.runner.launch(ahead, tokens)
        samples = tokens.read()
        return [(request, samples[row]) for request, row in rows.items()]

    def settle(self) -> None:
        """If all have left, the step in flight is for nobody, and will never be read."""
        if self.flight is not None and not self.scheduler.running:
            self.stats.forward_calls += 1
            self.stats.discard(self.flight.plan.num_tokens)
            self.flight = None

    def abandon(self, requests: list[Request]) -> None:
        """After an interrupt, which may have come while placeholders were on loan."""
        self.flight = None
        for request in requests:
            if request.token_ids[-1] < 0:
                request.token_ids.pop()
