"""`snapshot` and `with_shared_blocks`."""

import pytest

from ...stepllm.server.metrics import describe, snapshot, with_shared_blocks
from ..helpers import SEED, exactly, make_llm


@pytest.fixture
def engine():
    options = {"block_size": 2, "max_kv_tokens": 60, "max_num_seqs": 5}
    return make_llm(attention_backend="reference", **options).engine


def test_an_idle_engine_uses_no_blocks_though_some_are_cached(engine):
    engine.add_request("a", [1, 2, 3, 4, 5], exactly(1))
    engine.step()
    engine.stats.cached_tokens, engine.stats.preemptions = 50 + SEED, 7
    assert snapshot(engine) == {
        "block_size": 2,
        "num_blocks": 30,
        "used_blocks": 0,
        "running": [],
        "waiting": [],
        "num_waiting": 0,
        "generated_tokens": 1,
        "cached_tokens": 50 + SEED,
        "preemptions": 7,
    }


def test_a_shared_block_is_counted_once_and_listed_with_all_of_its_users(engine):
    engine.add_request("three", [1, 2], exactly(9, n=3))
    engine.add_request("two", [3, 4], exactly(9, n=2))
    for name in "cab":
        engine.add_request(name, [5], exactly(9))
    engine.step()
    engine.step()
    running, waiting = list(engine.scheduler.running), list(engine.scheduler.waiting)
    first_block = {request.request_id: request.blocks[0] for request in running}
    state = snapshot(engine)
    shared = {first_block["three"]: 3, first_block["two"]: 2}
    assert with_shared_blocks(state) == state | {"shared_blocks": shared}
    assert (state["used_blocks"], state["num_waiting"]) == (7, 3)
    assert state["running"] == [describe(request) for request in running]
    assert state["waiting"] == [describe(request) for request in waiting]
    assert snapshot(engine) == state, "looking has changed the engine"
