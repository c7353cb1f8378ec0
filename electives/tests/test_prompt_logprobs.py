"""Scoring a prompt gives the logprobs of `transformers`, however the prompt is scheduled."""

import math
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ..stepllm import SamplingParams
from ..stepllm.execution.memory import largest_batch
from ..stepllm.sampling.scoring import ROWS_AT_ONCE, score
from .helpers import (
    TIE,
    assert_greedy,
    assert_no_memory_held,
    exactly,
    interrupt,
    make_llm,
    make_request,
    model,
    model_of,
    oracle,
    oracle_logits,
    random_ids,
    random_tensor,
)
from .scripted import drain
from .test_interrupts import Finger


def assert_scores(result, count):
    """Each prompt token but the first has its own logprob, and the `count` likeliest beside it."""
    first, *rest = result.prompt_token_ids
    assert result.prompt_logprobs[0] is None
    rows = oracle_logits([first], rest).log_softmax(dim=-1)
    for token_id, entries, row in zip(rest, result.prompt_logprobs[1:], rows, strict=True):
        others = [entry for other, entry in entries.items() if other != token_id]
        assert len(others) == count - (entries[token_id].rank <= count)
        assert all(entry.rank <= count for entry in others)
        for other, entry in entries.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=TIE)
            assert (row > row[other] + TIE).sum() < entry.rank <= (row >= row[other] - TIE).sum()


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def count_rows(model):
    """A list that gains, with each of the model's forward calls, its number of rows of logits."""
    rows = []
    model.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    return rows


@pytest.mark.parametrize("positions", [range(1), range(3, 7), range(5, 79)])
def test_logits_at_a_position_score_the_token_after_it(positions):
    prompt, logits = random_ids(80), random_tensor(len(positions), model().config.vocab_size)
    scores = score(logits, make_request(prompt, prompt_logprobs=2), positions)
    for position, entries, row in zip(positions, scores.logprobs, logits, strict=True):
        token_id = prompt[position + 1]
        assert entries.keys() == {token_id, *row.topk(2).indices.tolist()}
        assert entries[token_id].logprob == pytest.approx(row.log_softmax(0)[token_id].item())


def test_scoring_makes_no_copy_of_all_the_rows():
    logits, sizes = random_tensor(3 * ROWS_AT_ONCE, model().config.vocab_size), []
    request = make_request(random_ids(len(logits) + 1), prompt_logprobs=0)

    def memory(tensor):
        return tensor.untyped_storage().data_ptr()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and memory(result) != memory(logits):
                sizes.append(result.numel())
            return result

    with Watch():
        assert len(score(logits, request, range(len(logits))).logprobs) == len(logits)
    assert max(sizes) <= logits[:ROWS_AT_ONCE].numel()


def test_perplexity_is_that_of_transformers_whatever_the_sampling_settings():
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, temperature=3, repetition_penalty=2)
    (result,) = generate(make_llm(), "Once upon a time there was a fox, a small fox.", params)
    ids = result.prompt_token_ids
    logprobs = [result.prompt_logprobs[i][ids[i]].logprob for i in range(1, len(ids))]
    loss = oracle()(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    assert math.exp(-sum(logprobs) / len(logprobs)) == pytest.approx(loss.exp().item(), rel=TIE)


@pytest.mark.parametrize("budget", [1, 5, 64])
def test_each_token_takes_one_row_of_logits_and_a_step_no_more_than_its_budget(budget):
    llm = make_llm(max_num_batched_tokens=budget)
    rows, prompts = count_rows(model_of(llm)), [random_ids(n, seed=n) for n in (4, 11, 1, 6)]
    params = [exactly(3, prompt_logprobs=count) for count in (None, 3, 1, 0)]
    plain, long, single, short = results = generate(llm, prompts, params)
    assert plain.prompt_logprobs is None and single.prompt_logprobs == [None]
    assert_scores(long, 3)
    assert_scores(short, 0)
    for result in results:
        assert_greedy(result)
    assert sum(rows) == (11 - 1) + (6 - 1) + llm.stats.generated_tokens
    assert max(rows) <= budget == len(largest_batch(llm.engine.config, 64).logit_rows)


def test_scoring_takes_nothing_from_a_warm_prefix_cache_but_leaves_blocks_in_it():
    llm, prompt = make_llm(block_size=4), random_ids(13)
    for _ in range(2):
        (result,) = generate(llm, [prompt], exactly(1, prompt_logprobs=1))
        assert_scores(result, 1)
    assert llm.stats.cached_tokens == 0
    assert generate(llm, [prompt], exactly(1))[0].num_cached_tokens == 12


@pytest.mark.parametrize(
    ("mode", "caching"), [("recompute", False), ("recompute", True), ("swap", False)]
)
def test_request_preempted_in_the_middle_of_its_prompt_scores_each_token_once(mode, caching):
    sizes = {"block_size": 2, "max_kv_tokens": 20, "max_num_batched_tokens": 4}
    llm = make_llm(preemption_mode=mode, enable_prefix_caching=caching, trace=True, **sizes)
    rows, params = count_rows(model_of(llm)), [exactly(5), exactly(2, prompt_logprobs=1)]
    _, result = generate(llm, [random_ids(2), random_ids(16, seed=1)], params)
    preempted_at = next(i for i, step in enumerate(llm.trace) if step.preempted)
    assert 0 < sum(step.computed.get("1", 0) for step in llm.trace[:preempted_at]) < 15
    assert_scores(result, 1)
    assert sum(rows) == 15 + llm.stats.generated_tokens
    assert (llm.stats.swap_outs > 0, llm.stats.cached_tokens > 0) == (mode == "swap", caching)


def test_prompt_is_scored_once_for_all_samples_even_those_that_wait_for_a_slot():
    llm, prompt = make_llm(max_num_seqs=2, block_size=4), random_ids(10)
    params = SamplingParams(n=3, seed=1, max_tokens=3, ignore_eos=True)
    (plain,) = generate(llm, [prompt], params)
    rows = count_rows(model_of(llm))
    (result,) = generate(llm, [prompt], replace(params, prompt_logprobs=0))
    assert_scores(result, 0)
    assert [o.token_ids for o in result.outputs] == [o.token_ids for o in plain.outputs]
    assert sum(rows) == 10 + 3 * 2  # The prompt's last row gives all three their first token.


def test_interrupted_prompt_is_scored_from_where_it_was():
    llm = make_llm(max_num_batched_tokens=4, block_size=2)
    rows = count_rows(model_of(llm))
    llm.engine.add_request("a", random_ids(11), exactly(1, prompt_logprobs=1, n=2))
    interrupt(llm, forward_call=1)
    with pytest.raises(KeyboardInterrupt):
        drain(llm)
    assert_scores(drain(llm)["a"], 1)
    assert sum(rows) == 10 + 2  # After a restart, each sample computes its own first token.


def test_interrupt_while_scores_are_handed_out_loses_and_repeats_none():
    llm = make_llm(max_num_batched_tokens=2)

    def play(finger):
        llm.engine.add_request("a", [1, 2, 3], exactly(1, prompt_logprobs=0))
        tracer = sys.gettrace()
        with suppress(KeyboardInterrupt):
            sys.settrace(finger)
            try:
                llm.engine.step()
            finally:
                sys.settrace(tracer)
        return [list(entries) for entries in drain(llm)["a"].prompt_logprobs[1:]]

    play(Finger())  # some lines run only the first time
    play(watcher := Finger())
    for moment, (file, _) in enumerate(watcher.lines, start=1):
        if file.endswith("engine.py"):
            assert play(finger := Finger(moment)) == [[2], [3]]
            assert finger.pressed


@pytest.mark.parametrize(("forward_call", "entries"), [(0, 1), (1, 5)])
def test_nan_in_a_scored_row_is_an_error_for_that_request_alone(forward_call, entries):
    llm = make_llm(max_num_batched_tokens=7, max_num_seqs=3)
    rows = count_rows(model_of(llm))

    def spoil_the_last_row(_, inputs, logits):
        if len(rows) == forward_call + 1:
            logits[-1, 0] = math.nan

    model_of(llm).register_forward_hook(spoil_the_last_row)
    params = [exactly(3, prompt_logprobs=0), exactly(3, prompt_logprobs=0, n=2)]
    with pytest.warns(UserWarning, match="NaN or infinite"):
        good, bad = generate(llm, [random_ids(3), random_ids(9, seed=1)], params)
    assert_scores(good, 0)
    assert_greedy(good)
    assert [(o.token_ids, o.finish_reason) for o in bad.outputs] == [([], "error")] * 2
    assert len(bad.prompt_logprobs) == entries  # those of the steps before
    assert_no_memory_held(llm)


@pytest.mark.parametrize("count", [-1, 1.5, True, "2", 10**6])
def test_bad_count_is_refused_by_name(count):
    with pytest.raises(ValueError, match="prompt_logprobs"):
        make_request([1, 2], prompt_logprobs=count)
