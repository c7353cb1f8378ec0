"""Penalties, filters and the draw: each alone, then together beside those of `transformers`."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from ..stepllm import SamplingParams
from ..stepllm.sampling.filters import (
    keep_min_p,
    keep_top_k,
    keep_top_p,
    keep_top_p_among,
    penalize,
)
from ..stepllm.sampling.sampler import distribution, draw, sample
from .helpers import (
    PROMPTS,
    SEED,
    answers,
    assert_greedy,
    assert_logprobs,
    make_llm,
    make_request,
    oracle_logits,
    random_ids,
    random_tensor,
)

PROBS = [0.125, 0.5, 0.0625, 0.25, 0.0625]  # Exact in binary, so no cutoff depends on rounding.
ALL = [0, 1, 2, 3, 4]


def survivors(keep, settings, scale=1.0):
    """The tokens that a filter leaves in each row, with one row of PROBS for each setting."""
    before = torch.tensor([PROBS] * len(settings)) * scale
    probs = before.clone()
    keep(probs, settings)
    assert torch.equal(probs, before * (probs > 0)), "survivors must keep their values"
    return [row.nonzero().flatten().tolist() for row in probs]


class Work(TorchFunctionMode):
    """Notes what PyTorch is asked to do."""

    def __init__(self):
        super().__init__()
        self.calls, self.longest_sort = [], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append(func.__name__)
        if func.__name__ in ("sort", "topk"):
            self.longest_sort = max(self.longest_sort, result.values.shape[-1])
        return result


def generators(count):
    return [np.random.default_rng([SEED, row]) for row in range(count)]


def test_top_k_keeps_each_rows_own_number_of_tokens():
    assert survivors(keep_top_k, [1, 3, 0, 2]) == [[1], [0, 1, 3], ALL, [1, 3]]


@pytest.mark.parametrize("k", [0, -1, 5, 10**9])
def test_top_k_below_one_or_beyond_the_vocabulary_keeps_all(k):
    assert survivors(keep_top_k, [k]) == [ALL]
    assert survivors(keep_top_k, [k, 1]) == [ALL, [1]]


@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_top_p_keeps_just_enough_tokens_to_reach_its_share_of_the_row(scale):
    kept = survivors(keep_top_p, [0.4, 0.6, 0.75, 0.8, 1.0], scale)
    assert kept == [[1], [1, 3], [1, 3], [0, 1, 3], ALL]


def test_top_p_among_the_top_k_equals_top_p_over_the_whole_row_even_with_ties():
    probs = (random_tensor(60, 300) * 2).round().exp()  # so that many tie with the k-th
    shares = [0.0, 0.3, 0.6, 0.9, 0.999, 1.0] * 10
    ks = torch.tensor([1, 2, 5, 11, 20] * 12)[:, None]
    probs *= probs >= probs.topk(20).values.gather(1, ks - 1)
    expected = probs.clone()
    keep_top_p(expected, shares)
    keep_top_p_among(probs, shares, 20)
    assert torch.equal(probs, expected)


@pytest.mark.parametrize("spread", [0, 1e-6, 0.3, 3, 30])
@pytest.mark.parametrize("share", [0.0, 0.3, 0.9, 0.99])
def test_top_p_keeps_what_sorting_the_whole_row_would(share, spread):
    logits = random_tensor(8, 300).double() * spread
    logits[4:] = logits[4:].round()  # so that many tie
    probs = logits.softmax(dim=-1)
    stay = transformers.TopPLogitsWarper(share)(None, logits).isfinite()
    # `transformers` parts tokens that tie, and we keep them all.
    expected = probs * (probs >= probs.where(stay, 1).amin(dim=-1, keepdim=True))
    keep_top_p(probs, [share] * 8)
    assert torch.equal(probs, expected)


def test_top_p_sorts_only_the_candidates_of_the_rows_that_ask_for_it():
    logits = torch.zeros(2, 300)
    logits[0, :5] = torch.arange(10, 15)
    with Work() as work:
        distribution(logits, [make_request([1], top_p=0.9), make_request([1])])
    assert work.longest_sort == 5


def test_top_p_after_top_k_sorts_only_those_and_reads_nothing_back():
    requests = [make_request([1], top_p=0.9, top_k=20, presence_penalty=1), make_request([1])]
    logits = random_tensor(2, 300)
    with Work() as work:
        distribution(logits, requests)
    assert work.longest_sort == 20 and not {"__int__", "__bool__", "item", "tolist"} & {*work.calls}


def test_row_that_is_not_numbers_leaves_the_top_p_of_others_alone():
    probs = torch.tensor([[math.nan] * 5, PROBS])
    keep_top_p(probs[:1], [0.6])
    keep_top_p(probs, [0.6, 0.6])
    assert probs[1].tolist() == [0, 0.5, 0, 0.25, 0]


@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_min_p_cuts_at_a_fraction_of_the_best(scale):
    assert survivors(keep_min_p, [0.0, 0.2, 0.5, 0.6], scale) == [ALL, [0, 1, 3], [1, 3], [1]]


def test_best_token_survives_the_harshest_filter():
    assert survivors(keep_top_p, [0.0, 1e-12]) == survivors(keep_min_p, [1.0, 1.0]) == [[1], [1]]


def test_equally_likely_tokens_share_one_fate():
    assert survivors(keep_top_k, [4]) == survivors(keep_top_p, [0.9]) == [ALL]


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        ({"repetition_penalty": 2.0}, [2.0, -8.0, 2.0, -8.0, 4.0]),
        ({"presence_penalty": 1.0}, [4.0, -4.0, 3.0, -5.0, 4.0]),
        ({"frequency_penalty": 1.0}, [4.0, -4.0, 1.0, -5.0, 4.0]),
        (
            {"repetition_penalty": 2.0, "presence_penalty": 0.5, "frequency_penalty": -1.0},
            [2.0, -8.0, 4.5, -7.5, 4.0],
        ),
    ],
)
def test_repetition_counts_the_prompt_and_the_other_penalties_only_the_output(penalties, expected):
    request = make_request([0, 1, 0], output=[2, 3, 2, 2], **penalties)
    logits = torch.tensor([4.0, -4.0, 4.0, -4.0, 4.0])
    assert penalize(logits[None], [request]).tolist() == [expected]
    assert logits.tolist() == [4, -4, 4, -4, 4], "logprobs are reported from the original"


def test_each_row_of_a_batch_has_its_own_penalties():
    settings = [
        {"repetition_penalty": 2.0},
        {},
        {"frequency_penalty": 1.0},
        {"presence_penalty": 1},
    ]
    requests = [make_request([0] * (1 + i), [i, i], **own) for i, own in enumerate(settings)]
    expected = [[2, 4, 4, 4], [4, 4, 4, 4], [4, 4, 2, 4], [4, 4, 4, 3]]
    assert penalize(torch.full((4, 4), 4.0), requests).tolist() == expected


def test_penalties_take_as_many_operations_for_many_rows_as_for_one_and_none_if_unused():
    def calls(rows, **penalties):
        requests = [make_request([1, 2], [3, 3], **penalties) for _ in range(rows)]
        logits = torch.zeros(rows, 4)
        with Work() as work:
            penalize(logits, requests)
        return [name for name in work.calls if name != "__get__"]  # such as `shape`

    penalties = {"repetition_penalty": 2.0, "presence_penalty": 1.0, "frequency_penalty": 1.0}
    assert calls(32, **penalties) == calls(1, **penalties) and calls(32) == []


def test_penalties_read_each_token_of_the_history_only_once():
    request, logits = make_request([0], frequency_penalty=1.0), torch.zeros(4)
    for token_id, expected in (1, [0, -1, 0, 0]), (2, [0, -1, -1, 0]), (1, [0, -2, -1, 0]):
        request.token_ids.append(token_id)
        assert penalize(logits[None], [request]).tolist() == [expected]
        request.token_ids[-1] = 3  # which would show, if it were read again


def test_penalty_and_filters_apply_in_the_order_of_transformers():
    settings = [(1.3, 0.7, 40, 0.9, 0.02), (1.1, 2.0, 10, 0.7, 0.3), (2.0, 1.5, 200, 0.8, 0.1)]
    logits, prompt = random_tensor(3, 300) * 2, list(range(0, 300, 3))
    requests, expected = [], []
    for row, (penalty, temperature, k, p, min_p) in zip(logits, settings, strict=True):
        options = {"temperature": temperature, "top_k": k, "top_p": p, "min_p": min_p}
        requests.append(make_request(prompt, repetition_penalty=penalty, **options))
        scores = row[None].clone()
        for processor in [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(k),
            transformers.TopPLogitsWarper(p),
            transformers.MinPLogitsWarper(min_p),
        ]:
            scores = processor(torch.tensor([prompt]), scores)
        expected.append(scores[0].softmax(dim=-1))
    ours = distribution(logits, requests)
    assert_close(ours / ours.sum(dim=-1, keepdim=True), torch.stack(expected))


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 2e-5])
def test_tiny_temperature_picks_the_best_token_even_beside_a_warm_request(temperature):
    logits = random_tensor(2, 300) * 1000
    requests = [make_request([1], temperature=temperature), make_request([1])]
    assert distribution(logits, requests).isfinite().all()
    assert sample(logits, requests)[0].token_id == logits[0].argmax()


def test_greedy_choice_feels_the_penalties():
    request = make_request([0], temperature=0, repetition_penalty=2.0)
    assert sample(torch.tensor([[3.0, 2.0]]), [request])[0].token_id == 1


@pytest.mark.parametrize("seeded", [True, False])
def test_draws_follow_the_distribution_of_a_row_that_need_not_sum_to_one(seeded):
    shares, count = {0: 0.1, 5: 0.4, 127: 0.05, 128: 0.25, 299: 0.2}, 3000
    probs = torch.zeros(count, 300)
    probs[:, list(shares)] = torch.tensor(list(shares.values())) * 3
    drawn = draw(probs, generators(count) if seeded else [None] * count).tolist()
    assert set(drawn) == set(shares)
    for token_id, share in shares.items():
        spread = math.sqrt(share * (1 - share) / count)
        assert drawn.count(token_id) / count == pytest.approx(share, abs=5 * spread)


def test_each_row_draws_with_its_own_generator():
    probs = random_tensor(8, 300).exp()
    alone = [
        draw(row[None].clone(), [g]).item() for row, g in zip(probs, generators(8), strict=True)
    ]
    assert draw(probs, generators(8)).tolist() == alone
    every_other = [g if row % 2 else None for row, g in enumerate(generators(8))]
    assert draw(probs, every_other).tolist()[1::2] == alone[1::2]


def test_requests_without_a_seed_need_no_generator_and_leave_the_programs_alone(monkeypatch):
    requests = [make_request([1]) for _ in range(12)]
    monkeypatch.delattr(np.random, "default_rng")
    before = torch.get_rng_state()
    first, second = (sample(torch.zeros(12, 300), requests) for _ in range(2))
    assert first != second and len({drawn.token_id for drawn in first}) > 6
    assert torch.equal(torch.get_rng_state(), before)


def test_each_position_gets_fresh_randomness():
    requests = [make_request([1], output=[1] * length, seed=SEED) for length in range(12)]
    assert len({drawn.token_id for drawn in sample(torch.zeros(12, 300), requests)}) > 6


def test_seed_decides_the_answer_whatever_else_is_in_the_call():
    def hot(seed):
        return SamplingParams(temperature=3, seed=seed, max_tokens=12, ignore_eos=True)

    llm = make_llm()
    (alone,) = answers(llm, PROMPTS[0], hot(SEED))
    params = [hot(SEED + 1), hot(SEED), hot(None), hot(None)]
    other, same, unseeded, unseeded_too = answers(llm, [PROMPTS[0]] * 4, params)
    assert same == alone != other
    assert unseeded != unseeded_too


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}])
def test_filter_that_leaves_one_token_gives_the_greedy_answer(only_the_best):
    params = SamplingParams(temperature=5, max_tokens=6, seed=SEED, **only_the_best)
    assert_greedy(make_llm().generate(PROMPTS[0], params, use_tqdm=False)[0])


def test_logprobs_are_the_models_own_for_the_chosen_token_and_the_likeliest():
    options = {"temperature": 3, "repetition_penalty": 1.5, "max_tokens": 5, "seed": SEED}
    params = [SamplingParams(logprobs=count, **options) for count in (3, 0, None)]
    three, zero, none = make_llm().generate([random_ids(6)] * 3, params, use_tqdm=False)
    assert_logprobs(three)
    (output,) = three.outputs
    logits = oracle_logits(three.prompt_token_ids, output.token_ids)
    for token_id, reported, row in zip(output.token_ids, output.logprobs, logits, strict=True):
        by_rank = {entry.rank: row[i].item() for i, entry in reported.items()}
        assert token_id in reported and {1, 2, 3} <= set(by_rank) and len(reported) <= 4
        ordered = row.sort(descending=True).values.tolist()
        assert by_rank == pytest.approx({rank: ordered[rank - 1] for rank in by_rank}, abs=1e-3)
    assert [list(entry) for entry in zero.outputs[0].logprobs] == [[i] for i in output.token_ids]
    assert none.outputs[0].logprobs is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("top_k", -2),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("seed", 1.5),
        ("logprobs", -1),
    ],
)
def test_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        SamplingParams(**{name: value})


def test_more_logprobs_than_tokens_are_refused():
    with pytest.raises(ValueError, match="logprobs.*100000"):
        answers(make_llm(), PROMPTS[0], SamplingParams(logprobs=100_000))


def test_seed_of_minus_one_is_no_seed():
    params = SamplingParams(seed=-1, temperature=100, max_tokens=8, ignore_eos=True)
    first, second = answers(make_llm(), PROMPTS[:1] * 2, params)
    assert first != second


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_programs_default_dtype_changes_no_answer(dtype):
    params = SamplingParams(seed=SEED, max_tokens=4, top_p=0.9, presence_penalty=0.3, logprobs=5)
    expected = make_llm().generate(PROMPTS, params, use_tqdm=False)
    torch.set_default_dtype(dtype)
    try:
        assert make_llm().generate(PROMPTS, params, use_tqdm=False) == expected
    finally:
        torch.set_default_dtype(torch.float32)
