"""`Engine._step`, called by itself."""

import time

import pytest
import torch

from ..helpers import (
    exactly,
    greedy,
    logits_of,
    make_llm,
    make_request,
    random_ids,
    random_tensor,
)


class Scripted(torch.nn.Module):
    """A model whose last row favours one token, and whose other rows favour another far more."""

    def __init__(self, config, best, offset=0.0):
        super().__init__()
        self.config, self.best, self.offset = config, best, offset
        self.inputs, self.times = [], []

    def forward(self, token_ids):
        self.inputs.append(token_ids.tolist())
        self.times.append(time.perf_counter())
        logits = random_tensor(len(token_ids), self.config.vocab_size).clamp(max=1)
        logits[:-1, 9] = 50
        logits[-1, self.best] = 1.25
        return logits + self.offset


@pytest.fixture
def engine():
    return make_llm(trace=True).engine


@pytest.mark.parametrize(
    ("length", "best", "offset"), [(1, 300, 0), (2, 0, 0), (5, 767, -1000), (40, 41, 1000)]
)
def test_best_token_of_the_last_row_is_appended_as_an_int(engine, length, best, offset):
    engine.model = Scripted(engine.model_config, best, offset)
    prompt = random_ids(length)
    request = make_request(prompt)
    engine._step(request)
    assert request.token_ids == [*prompt, best]
    assert type(request.token_ids[-1]) is int


def test_model_sees_the_prompt_and_the_output_so_far_once_in_each_step(engine):
    engine.model = Scripted(engine.model_config, best=7)
    request = make_request([0, 1])
    for _ in range(3):
        engine._step(request)
    assert engine.model.inputs == [[0, 1], [0, 1, 7], [0, 1, 7, 7]]


def test_step_that_ends_a_request_gives_it_its_reason_and_is_counted(engine):
    (eos,) = engine.model_config.eos_token_ids
    engine.model = Scripted(engine.model_config, best=eos)
    for params, reason in (greedy(5), "stop"), (exactly(1), "length"), (exactly(5), None):
        request = engine.new_request("a", [1, 2], params)
        engine._step(request)
        assert (request.output_token_ids, request.finish_reason) == ([eos], reason)
    assert engine.stats.generated_tokens == 3


def test_work_is_recorded_under_the_requests_id(engine):
    short, long = make_request([1], request_id="x"), make_request([1] * 6, [2, 3], request_id="y")
    for request in short, long, short:
        engine._step(request)
    assert [step.computed for step in engine.trace] == [{"x": 1}, {"y": 8}, {"x": 2}]
    assert [step.generated for step in engine.trace] == [{"x": 1}, {"y": 1}, {"x": 1}]
    assert (engine.stats.forward_calls, engine.stats.computed_tokens) == (3, 11)


def test_clock_is_read_before_the_work_and_the_record_comes_last(engine):
    engine.model, request, records = Scripted(engine.model_config, best=7), make_request([1]), []

    def record(started, computed, generated):
        records.append((started, request.output_token_ids))

    engine._record = record
    before = time.perf_counter()
    engine._step(request)
    ((started, output),) = records
    assert before <= started <= engine.model.times[0]
    assert output == [7]


def test_real_model_scores_no_token_above_the_chosen_one(engine):
    request = make_request(random_ids(12))
    scores = logits_of(request.token_ids)[-1]
    engine._step(request)
    assert (scores <= scores[request.token_ids[-1]] + 1e-3).all()
