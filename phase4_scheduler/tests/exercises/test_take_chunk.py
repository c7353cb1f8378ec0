"""`Scheduler._take_chunk`: a request gets what it lacks, or what the step has left."""

import pytest

from ...stepllm.scheduling.plan import Chunk, Plan
from ..helpers import make_request
from .queues import scheduler_with


def request_of(prompt, output=(), computed=0):
    request = make_request(prompt, output)
    request.num_computed_tokens = computed
    return request


def test_requests_share_the_budget_and_earlier_chunks_stay():
    scheduler, plan = scheduler_with(), Plan(budget=9)
    decoding = request_of([1, 2], output=[3, 0], computed=3)
    short = request_of([5, 0, 6])
    long = request_of(list(range(300)), computed=200)
    for request, left in (decoding, 8), (short, 5), (long, 0):
        scheduler._take_chunk(request, plan)
        assert plan.budget == left
    assert plan.chunks == [
        Chunk(decoding, 3, [0]),
        Chunk(short, 0, [5, 0, 6]),
        Chunk(long, 200, [200, 201, 202, 203, 204]),
    ]


@pytest.mark.parametrize(
    ("budget", "token_ids", "left"),
    [(1, [2], 0), (3, [2, 3, 4], 0), (4, [2, 3, 4, 5], 0), (1000, [2, 3, 4, 5], 996)],
)
def test_chunk_runs_on_from_the_prompt_into_the_output(budget, token_ids, left):
    request, plan = request_of([1, 2, 3], output=[4, 5], computed=1), Plan(budget)
    scheduler_with()._take_chunk(request, plan)
    assert (plan.chunks, plan.budget) == ([Chunk(request, 1, token_ids)], left)
    assert (request.token_ids, request.num_computed_tokens) == ([1, 2, 3, 4, 5], 1)


def test_chunk_does_not_grow_when_its_request_gains_a_token():
    request, plan = request_of([1, 2, 3]), Plan(budget=8)
    scheduler_with()._take_chunk(request, plan)
    request.token_ids.append(4)
    assert plan.chunks[0].token_ids == [1, 2, 3]
