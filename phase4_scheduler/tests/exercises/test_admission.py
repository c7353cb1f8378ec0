"""`Scheduler._admit_waiting`: first come, first served, within three limits."""

import pytest

from ...stepllm.scheduling.plan import Plan
from .queues import names, scheduler_with

RUNNING = [("X", 10), ("Y", 20)]
WAITING = [("a", 5), ("b", 9), ("c", 1), ("d", 3)]


def admit(budget=50, **limits):
    scheduler, plan = scheduler_with(RUNNING, WAITING, **limits), Plan(budget)
    scheduler._admit_waiting(plan)
    return scheduler, plan


def assert_admitted(count, scheduler, plan):
    """The first `count` run behind X and Y, with memory and a chunk. The others have neither."""
    assert names(scheduler.running) == "XY" + "abcd"[:count]
    assert names(scheduler.waiting) == "abcd"[count:]
    assert names(chunk.request for chunk in plan.chunks) == "abcd"[:count]
    assert scheduler.kv.reserved_tokens == [30, 35, 44, 45, 48][count]
    assert plan.preempted == []


@pytest.mark.parametrize(("slots", "count"), [(2, 0), (3, 1), (5, 3), (6, 4), (50, 4)])
def test_requests_are_admitted_until_the_slots_or_the_queue_run_out(slots, count):
    assert_admitted(count, *admit(slots=slots))


@pytest.mark.parametrize(("capacity", "count"), [(30, 0), (34, 0), (35, 1), (43, 1), (45, 3)])
def test_request_that_does_not_fit_stays_in_front_and_holds_up_smaller_ones(capacity, count):
    assert_admitted(count, *admit(capacity=capacity))


@pytest.mark.parametrize(
    ("budget", "sizes", "left"),
    [(0, [], 0), (1, [1], 0), (5, [5], 0), (6, [5, 1], 0), (20, [5, 9, 1, 3], 2)],
)
def test_any_budget_at_all_admits_a_request_and_none_admits_nobody(budget, sizes, left):
    scheduler, plan = admit(budget)
    assert_admitted(len(sizes), scheduler, plan)
    assert ([len(chunk.token_ids) for chunk in plan.chunks], plan.budget) == (sizes, left)


def test_empty_queue_changes_nothing():
    scheduler, plan = scheduler_with(RUNNING), Plan(budget=7)
    scheduler._admit_waiting(plan)
    assert (names(scheduler.running), plan) == ("XY", Plan(budget=7))
