"""Prompts in, answers out: the tokens of `transformers`, the right ending, and counted work."""

import multiprocessing
import sys

import pytest
import torch

from ..stepllm import SamplingParams
from .helpers import (
    PROMPTS,
    answers,
    append,
    assert_greedy,
    exactly,
    greedy,
    interrupt,
    make_llm,
    make_request,
    model,
    random_ids,
    tokenizer,
    whole_story,
    work_alone,
)


@pytest.fixture
def llm():
    return make_llm(trace=True)


def test_greedy_answers_equal_transformers_and_keep_the_prompts_order(llm):
    prompts, lengths = [*PROMPTS, random_ids(20)], [24, 3, 12, 7]
    results = llm.generate(prompts, [exactly(length) for length in lengths], use_tqdm=False)
    assert [r.prompt_token_ids for r in results] == [*map(tokenizer().encode, PROMPTS), prompts[3]]
    assert [r.prompt for r in results] == [*PROMPTS, None]
    for result, length in zip(results, lengths, strict=True):
        (output,) = result.outputs
        assert (len(output.token_ids), output.finish_reason) == (length, "length")
        assert output.text == tokenizer().decode(output.token_ids)
        assert_greedy(result)


def test_one_string_is_one_prompt_and_no_prompts_is_no_work(llm):
    assert llm.generate([], use_tqdm=False) == []
    assert llm.stats.forward_calls == 0
    assert answers(llm, PROMPTS[0], greedy(4)) == answers(llm, PROMPTS[:1], greedy(4))


@pytest.mark.parametrize("left", [1, 6])
def test_answer_ends_at_eos_which_is_in_its_ids_but_not_in_its_text(llm, left):
    story = whole_story()
    (output,) = llm.generate([story[:-left]], greedy(20), use_tqdm=False)[0].outputs
    assert (output.token_ids, output.finish_reason) == (story[-left:], "stop")
    assert output.text == tokenizer().decode(story[-left:-1])  # Empty if EOS comes first.


def test_ignore_eos_carries_on_past_it(llm):
    *prompt, eos = whole_story()
    (token_ids,) = answers(llm, [prompt], exactly(3))
    assert (token_ids[0], len(token_ids)) == (eos, 3)


def test_answer_ends_at_the_models_last_position(llm):
    prompt = random_ids(model().config.max_positions - 2)
    (output,) = llm.generate([prompt], exactly(None), use_tqdm=False)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (2, "length")


def test_request_grows_until_its_limit():
    request = make_request([1, 2], max_tokens=2)
    append(request, 7)
    assert (request.token_ids, request.finish_reason) == ([1, 2, 7], None)
    append(request, 8)
    assert (request.output_token_ids, request.finish_reason) == ([7, 8], "length")
    assert request.prompt_token_ids == [1, 2]


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_stop_token_ends_a_request_and_beats_the_limit(max_tokens):
    (eos,) = model().config.eos_token_ids
    request = make_request([1, 2], max_tokens=max_tokens)
    append(request, eos)
    assert (request.output_token_ids, request.finish_reason) == ([eos], "stop")


def test_eos_in_the_prompt_ends_nothing():
    request = make_request([1, *model().config.eos_token_ids])
    append(request, 7)
    assert request.finish_reason is None


def test_engine_counts_the_work_that_it_does(llm):
    answers(llm, [random_ids(10)], exactly(6))
    assert [sum(step.computed.values()) for step in llm.trace] == work_alone(10, 6)
    assert [sum(step.generated.values()) for step in llm.trace] == [1] * 6
    answers(llm, [random_ids(3, seed=1)], exactly(2))
    assert llm.stats.forward_calls == llm.stats.generated_tokens == 8
    assert llm.stats.computed_tokens == sum(work_alone(10, 6) + work_alone(3, 2))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, 100_000], r"0 to \d+, got 100000"),
        ([-1], "got -1"),
        ([1.5], "got 1.5"),
        (None, "got None"),
        ([1] * 1030, "1030 tokens.*1024"),
    ],
)
def test_bad_prompt_is_refused_before_any_work_and_the_engine_stays_usable(llm, prompt, cause):
    with pytest.raises(ValueError, match=cause):
        answers(llm, [PROMPTS[0], prompt], greedy(2))
    assert llm.stats.forward_calls == 0
    assert len(answers(llm, PROMPTS[0], exactly(2))[0]) == 2


@pytest.mark.parametrize("max_tokens", [0, -1, 2.5, True])
def test_max_tokens_must_be_a_positive_integer(max_tokens):
    with pytest.raises(ValueError, match=f"max_tokens.*at least 1.*{max_tokens}"):
        SamplingParams(max_tokens=max_tokens)


def test_params_are_one_for_all_or_one_each(llm):
    with pytest.raises(ValueError, match="3 prompts but 2"):
        answers(llm, PROMPTS, [greedy(1)] * 2)


def test_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="config.json"):
        make_llm(tmp_path)


def test_call_after_ctrl_c_starts_clean(llm):
    interrupt(llm, forward_call=2)
    with pytest.raises(KeyboardInterrupt):
        answers(llm, PROMPTS, exactly(8))
    before = llm.stats.generated_tokens
    assert_greedy(llm.generate(PROMPTS[1], exactly(5), use_tqdm=False)[0])
    assert llm.stats.generated_tokens == before + 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_is_told_to_spawn_instead_of_hanging():
    def child():
        for use in make_llm, lambda: answers(llm, PROMPTS, greedy(2)):
            with pytest.raises(RuntimeError, match="spawn"):
                use()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        llm = make_llm()
        answers(llm, [random_ids(300)], greedy(1))
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    finally:
        torch.set_num_threads(threads)
    process.join(60)
    assert process.exitcode == 0
