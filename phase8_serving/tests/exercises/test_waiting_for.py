"""`Scheduler.waiting_for`."""

from functools import cache

import pytest

from ...stepllm.engine_config import EngineConfig
from ...stepllm.scheduling.scheduler import Scheduler
from ..helpers import SEED, exactly, make_llm, random_ids


@cache
def engine():
    return make_llm(attention_backend="reference").engine  # so that no kernel is compiled


def make_request(prompt):
    return engine().new_request("a", prompt, exactly(16))


def after_a_step(lengths, slots=9, blocks=99, budget=99):
    """The first `len(lengths) - 1` prompts got one step. Then the last came."""
    config = EngineConfig(block_size=4, max_num_seqs=slots, max_num_batched_tokens=budget)
    scheduler = Scheduler(config, 4 * blocks)
    *early, late = (make_request(random_ids(n, SEED + i)) for i, n in enumerate(lengths))
    for request in early:
        scheduler.add(request)
    scheduler.advance(plan := scheduler.schedule())
    for chunk in plan.chunks:
        if chunk.samples:
            chunk.request.token_ids.append(1)
    scheduler.add(late)
    return scheduler


def test_with_nobody_in_line_there_is_no_reason():
    scheduler = after_a_step([8, 4], slots=1, blocks=2, budget=1)
    scheduler.waiting.clear()
    assert scheduler.waiting_for() is None


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"slots": 2, "blocks": 6, "budget": 6}, "slot"),
        ({"slots": 3, "blocks": 6, "budget": 6}, "memory"),
        ({"slots": 3, "blocks": 7, "budget": 5}, "budget"),
        ({"slots": 3, "blocks": 7, "budget": 6}, "budget"),  # 1 token and 5 are still to compute
        ({"slots": 3, "blocks": 7, "budget": 7}, None),
    ],
)
def test_the_first_reason_that_holds_is_given_and_nothing_changes(limits, reason):
    scheduler = after_a_step([3, 8, 13], **limits)

    def books():
        queues = scheduler.running, scheduler.waiting
        tables = [[(r, list(r.blocks), r.num_computed_tokens) for r in queue] for queue in queues]
        return tables, list(scheduler.kv.pool.free)

    before = books()
    assert scheduler.waiting_for() == reason
    assert books() == before


@pytest.mark.parametrize(("lengths", "reason"), [([12, 4], "memory"), ([4, 12], None)])
def test_only_the_first_in_line_counts(lengths, reason):
    scheduler = after_a_step([7, lengths[0]], blocks=4)
    scheduler.add(make_request(random_ids(lengths[1], SEED + 9)))
    assert scheduler.waiting_for() == reason


def test_a_slot_that_is_kept_for_a_fork_is_not_free():
    scheduler = after_a_step([8, 4], slots=2, budget=6)
    assert scheduler.waiting_for() is None
    scheduler.running[0].forks = [make_request([1])]
    assert scheduler.waiting_for() == "slot"
