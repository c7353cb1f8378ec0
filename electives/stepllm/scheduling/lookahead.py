"""Planning a step while the tokens of the one before are still unknown.

The scheduler needs to know how many tokens a request has, and not which. So each request that is
about to gain one is lent a placeholder, a negative id that says in which row the token will appear.

The guess that a request goes on can be wrong: its token may end it, or it may be aborted. Its
blocks are then freed as always, though the step ahead has yet to write to one of them. That does no
harm. The device works in order, so the block's next owner writes after it.
"""

import time
from dataclasses import replace

from .plan import Plan
from .request import Request
from .scheduler import Scheduler


def schedule_ahead(scheduler: Scheduler, rows: dict[Request, int]) -> Plan:
    """Plan the next step, as if each of these requests had its token from that row."""
    lent = []
    for request, row in rows.items():
        if len(request.token_ids) + 1 >= request.max_length:
            scheduler.remove(request)  # this end we can foresee, so its slot is free at once
        else:
            request.token_ids.append(-1 - row)
            lent.append(request)
    plan = scheduler.schedule()
    for request in lent:
        request.token_ids.pop()
    return plan


def catch_up(scheduler: Scheduler, plan: Plan) -> Plan:
    """The plan as we now know it: without those who have left, and with real tokens."""
    running = set(scheduler.running)
    chunks = [chunk for chunk in plan.chunks if chunk.request in running]
    for chunk in chunks:
        if chunk.is_placeholder:
            chunk.token_ids = chunk.request.token_ids[-1:]
            scheduler.kv.publish(chunk)
    return replace(plan, chunks=chunks, started=time.perf_counter())
