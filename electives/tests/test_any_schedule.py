"""The promise: no arrival order, limit or abort changes an answer, or leaves memory held."""

import random
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from ..stepllm import SamplingParams
from .helpers import (
    ENGINE_OPTIONS,
    REQUEST_OPTIONS,
    assert_greedy,
    assert_no_memory_held,
    make_llm,
    model,
    random_ids,
    seeded,
)
from .scripted import drain, next_token, scripted_llm


@dataclass
class Visit:
    prompt: list[int]
    params: SamplingParams
    arrives: int  # before this step
    aborts: int | None


def traffic(seed, count, steps):
    """Requests of at most 48 tokens, whose prompts often begin alike."""
    rng, visits = random.Random(seed), []
    for _ in range(count):
        prompt = random_ids(32, seed=rng.randrange(2))[: rng.choice([1, 4, 12, 16, 21, 32])]
        prompt += random_ids(rng.choice([0, 0, 1, 4]), seed=rng.random())
        params = SamplingParams(
            max_tokens=rng.choice([1, 5, 12, 12]),
            temperature=rng.choice([0, 0, 1.5]),
            seed=rng.randrange(1000),
            **rng.choice(REQUEST_OPTIONS),
        )
        arrives = rng.randrange(steps)
        aborts = arrives + rng.randrange(12) if rng.random() < 0.2 else None
        visits.append(Visit(prompt, params, arrives, aborts))
    return visits


def play(llm, visits):
    """Run the visits to their end. Return each one that gave any output, with its last."""
    results = {}
    for step in range(max(visit.aborts or visit.arrives for visit in visits) + 1):
        for i, visit in enumerate(visits):
            if visit.arrives == step:
                llm.engine.add_request(str(i), visit.prompt, visit.params)
            if visit.aborts == step:
                llm.engine.abort_request(str(i))
        results |= {result.request_id: result for result in llm.engine.step()}
    results |= drain(llm)
    assert_no_memory_held(llm)
    assert all(results[str(i)].finished for i, v in enumerate(visits) if v.aborts is None)
    return [(visits[int(i)], result) for i, result in results.items()]


def assert_ends_rightly(output, params):
    stops = [token_id in model().config.eos_token_ids for token_id in output.token_ids]
    assert not any(stops[:-1]) and len(stops) <= params.max_tokens
    at_limit = "length" if len(stops) == params.max_tokens else None
    assert output.finish_reason == ("stop" if stops[-1] else at_limit)


@seeded(max_examples=12)
@given(ENGINE_OPTIONS, st.integers(0, 2**32))
def test_greedy_answers_equal_transformers_and_seeded_ones_equal_a_lone_run(options, seed):
    for visit, result in play(make_llm(max_steps=2000, **options), traffic(seed, 5, steps=6)):
        for output in result.outputs:
            assert_ends_rightly(output, visit.params)
        if visit.params.temperature == 0:
            assert_greedy(result)
        else:
            (alone,) = make_llm().generate([visit.prompt], visit.params, use_tqdm=False)
            for output, expected in zip(result.outputs, alone.outputs, strict=True):
                assert output.token_ids == expected.token_ids[: len(output.token_ids)]


@seeded(max_examples=25)
@given(ENGINE_OPTIONS, st.integers(0, 2**32))
def test_books_balance_and_every_read_is_right_through_a_long_run(options, seed):
    llm = scripted_llm(max_steps=20_000, **options)
    for visit, result in play(llm, traffic(seed, 40, steps=120)):
        for index, output in enumerate(result.outputs):
            assert_ends_rightly(output, visit.params)
            for i, token_id in enumerate(output.token_ids):
                assert token_id == next_token(visit.prompt + output.token_ids[:i], index)
    assert llm.stats.peak_kv_tokens <= options["max_kv_tokens"]
