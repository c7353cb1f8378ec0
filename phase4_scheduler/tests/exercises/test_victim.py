"""`Scheduler._preempt`: the newest running request gives way."""

import pytest

from ...stepllm.scheduling.plan import Chunk, Plan
from .queues import names, scheduler_with


@pytest.mark.parametrize("lengths", [(3, 40, 9), (40, 9, 3), (9, 3, 40), (5, 5, 5)])
def test_newest_is_evicted_whatever_its_size_or_name(lengths):
    scheduler = scheduler_with(running=zip("zam", lengths, strict=True))
    scheduler._preempt(plan := Plan(budget=7))
    assert names(scheduler.running) == "za"
    assert names(scheduler.waiting) == names(plan.preempted) == "m"
    assert scheduler.kv.reserved_tokens == lengths[0] + lengths[1]


def test_each_victim_of_a_step_goes_ahead_of_all_who_wait():
    scheduler = scheduler_with([("a", 4), ("b", 6), ("c", 2)], waiting=[("x", 1), ("y", 8)])
    plan = Plan(budget=7)
    for running, waiting in ("ab", "cxy"), ("a", "bcxy"), ("", "abcxy"):
        scheduler._preempt(plan)
        assert (names(scheduler.running), names(scheduler.waiting)) == (running, waiting)
    assert sorted(names(plan.preempted)) == ["a", "b", "c"]
    assert scheduler.kv.reserved_tokens == 0


def test_victim_keeps_its_tokens_and_the_rest_of_the_step_stands():
    scheduler = scheduler_with([("a", 4), ("b", 6)])
    stays, victim = scheduler.running
    token_ids, chunk = list(victim.token_ids), Chunk(stays, 3, stays.token_ids[3:])
    scheduler._preempt(plan := Plan(budget=7, chunks=[chunk]))
    assert plan == Plan(budget=7, chunks=[chunk], preempted=[victim])
    assert (victim.token_ids, victim.finish_reason) == (token_ids, None)
    assert (victim.num_computed_tokens, stays.num_computed_tokens) == (0, 3)
