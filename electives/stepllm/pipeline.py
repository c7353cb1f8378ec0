"""Launch a step, then collect it. With overlap, the next is launched before this one is read.

    host:  draw N | schedule and launch N+1 | read N | update N | draw N+1 | ...
    GPU:   ... forward N ...................| draw N | forward N+1 ........| draw N+1 | ...

So the GPU need not wait for Python. Only the forward call runs ahead. A step's tokens are drawn
once the host knows all those before them, so seeds and penalties work as they always have.
"""

from .runner import Flight, Runner
from .scheduling.lookahead import catch_up, schedule_ahead
from .scheduling.plan import Plan
from .scheduling.request import Request, Results
from .scheduling.scheduler import Scheduler
from .scheduling.stats import Tracer


class Pipeline:
    def __init__(self, scheduler: Scheduler, runner: Runner, tracer: Tracer) -> None:
        self.scheduler, self.runner, self.tracer = scheduler, runner, tracer
        self.overlaps = scheduler.config.overlaps
        self.ahead: Flight | None = None  # the next step, if it has been launched already

    def schedule(self) -> Plan:
        if self.ahead is None:
            return self.scheduler.schedule()
        plan = catch_up(self.scheduler, self.ahead.plan)
        self.tracer.stats.discard(self.ahead.plan.num_tokens - plan.num_tokens)
        return plan

    def run(self, plan: Plan) -> Results:
        flight = self.ahead or self.runner.launch(plan)
        self.ahead = None
        self.scheduler.advance(plan)
        self.tracer.begin(plan)
        drawn = self.runner.collect(flight)
        # A flight that ran ahead also has rows of requests that have left since.
        staying = {chunk.request for chunk in plan.chunks}
        staying.update(*(request.forks for request in staying if request.forks))
        self.scheduler.fork_all(plan)
        if self.overlaps and not plan.scored:  # scores change what can be scheduled
            rows = {r: row for row, r in enumerate(drawn.requests) if r in staying}
            following = schedule_ahead(self.scheduler, rows)
            if following.chunks:
                self.ahead = self.runner.launch(following, drawn.tokens)
        return [result for result in drawn.read() if result[0] in staying]

    def settle(self) -> None:
        """If all have left, the step ahead is for nobody, and will never be read."""
        if self.ahead is not None and not self.scheduler.running:
            self.tracer.stats.forward_calls += 1
            self.tracer.stats.discard(self.ahead.plan.num_tokens)
            self.ahead = None

    def restart(self, requests: list[Request]) -> None:
        """Start afresh. An interrupt may have come while placeholders were on loan."""
        self.ahead = None
        for request in requests:
            if request.token_ids[-1] < 0:
                request.token_ids.pop()
        self.scheduler.restart(requests)
