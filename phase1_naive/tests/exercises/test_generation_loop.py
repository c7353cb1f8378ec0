"""`Engine.run`, with steps that append scripted tokens."""

import pytest

from ..helpers import make_llm, make_request, model

(EOS,) = model().config.eos_token_ids
ANSWERS = {"c": [5, 0, 6], "a": [EOS], "d": [7, 7, 7, 7, EOS], "b": [0]}


@pytest.fixture
def requests():
    limits = {"c": 3, "a": 9, "d": 9, "b": 1}
    return [make_request([1, 2], request_id=name, max_tokens=n) for name, n in limits.items()]


@pytest.fixture
def steps():
    """The id of the request that each step was given."""
    return []


@pytest.fixture
def engine(steps):
    def step(request):
        assert request.finish_reason is None, "a finished request was given another step"
        steps.append(request.request_id)
        request.append(ANSWERS[request.request_id][len(request.output_token_ids)])

    engine = make_llm().engine
    engine._step = step
    return engine


def test_every_request_gives_one_finished_output_in_the_order_given(engine, requests):
    results = list(engine.run(requests))
    assert [(r.request_id, r.outputs[0].token_ids) for r in results] == list(ANSWERS.items())
    assert [r.outputs[0].finish_reason for r in results] == ["length", "stop", "stop", "length"]


def test_each_output_is_yielded_before_the_next_request_starts(engine, requests, steps):
    results = engine.run(requests)
    assert steps == []
    assert ["".join(steps) for _ in results] == ["ccc", "ccca", "cccaddddd", "cccadddddb"]


def test_no_requests_give_no_outputs(engine):
    assert list(engine.run([])) == []
