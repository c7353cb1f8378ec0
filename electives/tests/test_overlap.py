"""Running ahead changes the order of the host's work, and no answer."""

import random
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ..stepllm import SamplingParams
from ..stepllm.engine_config import EngineConfig
from ..stepllm.model.batch import padded
from ..stepllm.sampling.pending import PendingTokens
from ..stepllm.scheduling.lookahead import schedule_ahead
from ..stepllm.scheduling.prefix_cache import hash_block
from ..stepllm.scheduling.request import Request, table_of
from ..stepllm.scheduling.scheduler import Scheduler
from .helpers import (
    ENGINE_OPTIONS,
    PROMPTS,
    answers,
    assert_no_memory_held,
    exactly,
    make_llm,
    make_request,
    model_of,
    seeded,
)
from .scripted import drain, next_token, scripted_llm
from .test_any_schedule import assert_ends_rightly, play, traffic
from .test_cuda_graph import answers as answers_with_graphs
from .test_cuda_graph import make_llm as llm_with_graphs


def overlapped(**options):
    return make_llm(async_scheduling=True, **options)


def test_each_placeholder_gets_the_token_of_its_row_and_real_tokens_stay():
    pending = PendingTokens(torch.zeros(3, 50), torch.tensor([30, 31, 32]))
    assert pending.fill_in(torch.tensor([-3, 0, 7, -1, 2])).tolist() == [32, 0, 7, 30, 2]
    nothing = PendingTokens(torch.zeros(0, 50), torch.zeros(0, dtype=torch.int64))
    assert nothing.fill_in(torch.tensor([4, 0])).tolist() == [4, 0]


def test_the_step_ahead_has_placeholders_and_gives_a_last_tokens_slot_to_the_next_in_line():
    scheduler = Scheduler(EngineConfig(max_num_seqs=3, block_size=2), 64)
    a, last, b, new = requests = [
        Request(str(i), SamplingParams(), [i, 7], [i, 7], frozenset(), max_length, 0, None)
        for i, max_length in enumerate([9, 3, 4, 9])
    ]
    for request in requests:
        scheduler.add(request)
    scheduler.advance(scheduler.schedule())
    ahead = schedule_ahead(scheduler, {a: 0, last: 2, b: 5})
    planned = [(chunk.request, chunk.start, chunk.token_ids) for chunk in ahead.chunks]
    assert planned == [(a, 2, [-1]), (b, 2, [-6]), (new, 0, [3, 7])]
    assert [request.token_ids for request in requests] == [[i, 7] for i in range(4)]
    assert last.blocks == []


def order_of_work(monkeypatch, params, **options):
    """F for each forward call, and r whenever the host reads a tensor."""
    llm, events, tolist = make_llm(**options), [], torch.Tensor.tolist
    model_of(llm).register_forward_hook(lambda *_: events.append("F"))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: events.append("r") or tolist(t))
    answers(llm, PROMPTS[:2], params)
    return "".join(events).replace("r" * 5, "r")  # with logprobs, a step has five tensors


@pytest.mark.parametrize(
    "params",
    [
        exactly(4),
        exactly(4, n=3),
        exactly(4, logprobs=2),
        SamplingParams(max_tokens=4, ignore_eos=True, presence_penalty=1, stop="\0"),
    ],
)
def test_the_next_step_is_launched_before_this_one_is_read(params, monkeypatch):
    assert order_of_work(monkeypatch, params) == "FrFrFrFr"
    monkeypatch.undo()
    assert order_of_work(monkeypatch, params, async_scheduling=True) == "FFrFrFrr"


def test_a_step_that_scores_a_prompt_waits_and_the_next_ones_do_not(monkeypatch):
    order = order_of_work(monkeypatch, exactly(4, prompt_logprobs=0), async_scheduling=True)
    assert re.fullmatch("Fr+FFrFrr", order)


@pytest.mark.parametrize("max_tokens", [1, 2, 5])
@pytest.mark.parametrize("block_size", [1, 2, 3])
def test_forks_beyond_the_slots_wait_for_their_first_token(block_size, max_tokens):
    prompts = [[1, 2, 3], [4, 5, 6, 7, 8]]
    forked = SamplingParams(n=4, seed=1, max_tokens=max_tokens, temperature=2, logprobs=1)
    results = []
    for ahead in False, True:
        llm = make_llm(max_num_seqs=3, block_size=block_size, async_scheduling=ahead)
        outputs = llm.generate(prompts, [exactly(1), forked], use_tqdm=False)[1].outputs
        results.append([(o.token_ids, [list(row) for row in o.logprobs]) for o in outputs])
        assert_no_memory_held(llm)
    assert results[0] == results[1]


def test_answers_that_end_at_their_limit_take_the_very_same_steps():
    def steps(llm):
        answers(llm, PROMPTS * 2, [exactly(count) for count in (1, 9, 3, 2, 7, 4)])
        return [replace(step, seconds=0) for step in llm.trace], llm.stats

    options = {"trace": True, "max_num_seqs": 2, "max_num_batched_tokens": 6, "block_size": 4}
    assert steps(overlapped(**options)) == steps(make_llm(**options))


def test_an_end_is_seen_one_step_late_and_its_extra_token_is_never_shown_or_findable():
    prompt = [5, 6, 7]
    (whole,) = answers(make_llm(), [prompt], exactly(8))
    end = next(i for i in range(2, 8) if whole[i] not in whole[:i])
    llm = overlapped(block_size=1)
    assert answers(llm, [prompt], exactly(8, stop_token_ids=[whole[end]])) == [whole[: end + 1]]
    assert (llm.stats.generated_tokens, llm.stats.discarded_tokens) == (end + 1, 1)
    assert_no_memory_held(llm)
    name, pool, found = bytes(32), llm.engine.scheduler.kv.pool, []
    for token_id in prompt + whole[: end + 1]:
        assert pool.find(hash_block(name, [-1])) is None
        found.append(pool.find(name := hash_block(name, [token_id])) is not None)
    assert found == [True] * (len(prompt) + end) + [False]


def test_a_new_request_with_an_aborted_ones_id_does_not_get_its_token():
    llm, expected = overlapped(), answers(make_llm(), PROMPTS[:2], exactly(5))
    llm.engine.add_request("stays", PROMPTS[0], exactly(5))
    llm.engine.add_request("a", PROMPTS[2], exactly(5))
    llm.engine.step()
    llm.engine.abort_request("a")
    llm.engine.add_request("a", PROMPTS[1], exactly(5))
    results = drain(llm)
    assert [results[name].outputs[0].token_ids for name in ("stays", "a")] == expected
    assert llm.stats.discarded_tokens == 1
    assert_no_memory_held(llm)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_request_preempted_while_its_token_is_in_flight_keeps_that_token(mode):
    options = {"max_kv_tokens": 16, "block_size": 2, "preemption_mode": mode}
    llm, prompts = overlapped(**options), [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert answers(llm, prompts, exactly(8)) == answers(make_llm(), prompts, exactly(8))
    assert llm.stats.preemptions and llm.stats.generated_tokens == 24
    assert_no_memory_held(llm)


def test_a_row_of_nan_ends_only_its_own_request():
    def spoil(module, inputs, logits):
        if len(logits) == 2:
            logits[0] = torch.nan

    llm = overlapped()
    model_of(llm).register_forward_hook(spoil)
    with pytest.warns(UserWarning, match="NaN"):
        failed, fine = answers(llm, PROMPTS[:2], exactly(4))
    assert failed == [] and [fine] == answers(make_llm(), PROMPTS[1:2], exactly(4))


def test_a_block_table_is_converted_only_when_it_has_changed():
    request = make_request([1])
    request.blocks = [7, 3]
    assert table_of(request) is table_of(request)
    for change in [7, 4], [7, 4, 70_000], [7]:
        request.blocks[:] = change
        assert padded([table_of(request).packed, bytes(16)])[0].tolist() == [*change, 0, 0, 0][:4]


def test_replayed_steps_run_ahead_too():
    llm = llm_with_graphs(True, async_scheduling=True, max_cudagraph_capture_size=16)
    assert answers_with_graphs(llm) == answers_with_graphs(llm_with_graphs(False))


EXTRAS = [
    {},
    {"stop": ["e ", "a"]},
    {"stop_token_ids": range(0, 768, 5)},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0},
    {"logprobs": 1},
    {"prompt_logprobs": 0},
]


@seeded(max_examples=16)
@given(ENGINE_OPTIONS, st.sampled_from([None, None, None, "ngram"]), st.integers(0, 2**32))
def test_any_schedule_gives_the_answers_of_a_lone_run_without_overlap(options, drafter, seed):
    rng, visits, plain = random.Random(seed), traffic(seed, 6, steps=6), make_llm()
    for visit in visits:
        visit.params = replace(visit.params, **rng.choice(EXTRAS))
    llm = overlapped(max_steps=2000, speculative_model=drafter, **options)
    for visit, result in play(llm, visits):
        (alone,) = plain.generate([visit.prompt], visit.params, use_tqdm=False)
        for ours, expected in zip(result.outputs, alone.outputs, strict=True):
            assert ours.token_ids == expected.token_ids[: len(ours.token_ids)]
            if result.finished:
                assert (ours.text, ours.finish_reason) == (expected.text, expected.finish_reason)
                assert ours.token_ids == expected.token_ids
                assert len(ours.logprobs or ()) == len(expected.logprobs or ())
                assert len(result.prompt_logprobs or ()) == len(alone.prompt_logprobs or ())


@seeded(max_examples=25)
@given(ENGINE_OPTIONS, st.integers(0, 2**32))
def test_books_balance_and_every_read_is_right_through_a_long_run(options, seed):
    llm = scripted_llm(max_steps=20_000, async_scheduling=True, **options)
    for visit, result in play(llm, traffic(seed, 40, steps=120)):
        for index, output in enumerate(result.outputs):
            assert_ends_rightly(output, visit.params)
            for i, token_id in enumerate(output.token_ids):
                assert token_id == next_token(visit.prompt + output.token_ids[:i], index)
