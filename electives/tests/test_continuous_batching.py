"""The batch is made up afresh for every step, with no padding and no idle rows."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .helpers import (
    PROMPTS,
    TOKEN_BY_TOKEN,
    answers,
    assert_greedy,
    assert_no_memory_held,
    batch_of,
    exactly,
    interrupt,
    make_llm,
    model_of,
    random_ids,
)
from .scripted import drain, scripted_llm
from .workloads import static_forward_calls, uneven


def test_batch_lays_the_chunks_end_to_end():
    batch = batch_of([[5, 6, 7], [1, 2, 3, 4, 9], [8, 8, 2, 3]], starts=[0, 4, 2])
    assert batch.token_ids.tolist() == [5, 6, 7, 9, 2, 3]
    assert batch.positions.tolist() == [0, 1, 2, 4, 2, 3]
    assert batch.query_starts.tolist() == [0, 3, 4, 6]
    assert batch.logit_rows.tolist() == [2, 3, 5]


def test_freed_slot_goes_to_the_oldest_waiting_request_in_the_next_step():
    llm = scripted_llm(max_num_seqs=2)
    for name, prompt_length, length in ("a", 3, 1), ("b", 4, 4), ("c", 5, 2), ("d", 2, 1):
        llm.engine.add_request(name, random_ids(prompt_length), exactly(length))
    drain(llm)
    computed = [step.computed for step in llm.trace]
    assert computed == [{"a": 3, "b": 4}, {"b": 1, "c": 5}, {"b": 1, "c": 1}, {"b": 1, "d": 2}]


def test_small_request_does_not_overtake_one_that_waits_for_memory():
    llm = scripted_llm(max_kv_tokens=20, **TOKEN_BY_TOKEN)
    for name, prompt_length in ("a", 10), ("large", 15), ("small", 2):
        llm.engine.add_request(name, random_ids(prompt_length), exactly(2))
    drain(llm)
    computed = [step.computed for step in llm.trace[:3]]
    assert computed == [{"a": 10}, {"a": 1}, {"large": 15, "small": 2}]


def test_late_request_joins_the_next_step_and_each_step_is_one_forward_call():
    llm, calls = make_llm(), []
    model_of(llm).layers[0].register_forward_hook(lambda *_: calls.append(1))
    llm.engine.add_request("early", PROMPTS[0], exactly(6))
    (first,) = llm.engine.step()
    llm.engine.add_request("late", PROMPTS[1], exactly(1))
    progress = {r.request_id: (len(r.outputs[0].token_ids), r.finished) for r in llm.engine.step()}
    assert progress == {"early": (2, False), "late": (1, True)}
    assert len(first.outputs[0].token_ids) == 1, "an output must not change once it is handed out"
    assert_greedy(drain(llm)["early"])
    assert llm.engine.step() == []
    assert len(calls) == llm.stats.forward_calls == 6


def test_uneven_answers_need_far_fewer_forward_calls_than_in_static_batches():
    llm, (prompts, lengths) = make_llm(max_num_seqs=8), uneven()
    outputs = answers(llm, prompts, [exactly(length) for length in lengths])
    assert [len(token_ids) for token_ids in outputs] == lengths
    assert static_forward_calls(lengths, 8) >= 1.8 * llm.stats.forward_calls
    assert llm.stats.computed_tokens == sum(map(len, prompts)) + sum(lengths) - len(lengths)


def test_id_is_refused_while_it_is_in_use_and_free_afterwards():
    llm = make_llm()
    llm.engine.add_request("a", [1, 2], exactly(2))
    with pytest.raises(ValueError, match="'a' is already in use"):
        llm.engine.add_request("a", [3], exactly(2))
    assert drain(llm)["a"].prompt_token_ids == [1, 2]
    llm.engine.add_request("a", [3], exactly(2))
    assert_greedy(drain(llm)["a"])


def test_generate_does_not_swallow_the_answers_of_requests_added_by_hand():
    llm = make_llm()
    llm.engine.add_request("mine", PROMPTS[0], exactly(2))
    with pytest.raises(ValueError, match="1 unfinished"):
        answers(llm, PROMPTS[1], exactly(2))
    assert drain(llm)["mine"].finished


@pytest.mark.parametrize("victim", ["decoding", "prefilling", "waiting"])
def test_abort_in_any_state_frees_memory_once_and_harms_nobody(victim):
    llm = make_llm(max_num_seqs=2, max_num_batched_tokens=8)
    lengths = {"decoding": 3, "prefilling": 30, "waiting": 4}
    for name, length in lengths.items():
        llm.engine.add_request(name, random_ids(length, seed=name), exactly(4))
    llm.engine.step()
    for name in victim, victim, "unknown":
        llm.engine.abort_request(name)
    results = drain(llm)
    assert set(results) == set(lengths) - {victim}
    for name, result in results.items():
        assert_greedy(result)
        llm.engine.abort_request(name)
    assert_no_memory_held(llm)


def test_ctrl_c_in_generate_leaves_no_memory_held():
    llm = make_llm(max_num_seqs=2)
    interrupt(llm, forward_call=1)
    with pytest.raises(KeyboardInterrupt):
        answers(llm, PROMPTS, exactly(4))
    assert_no_memory_held(llm)


@pytest.mark.parametrize("forward_call", [0, 2])
def test_stepping_on_after_ctrl_c_never_reads_the_half_written_cache(forward_call):
    llm = make_llm(max_kv_tokens=128)
    interrupt(llm, forward_call)
    for name in "ab":
        llm.engine.add_request(name, random_ids(40), exactly(5))
    with pytest.raises(KeyboardInterrupt):
        drain(llm)
    results = drain(llm)
    for name in "ab":
        assert len(results[name].outputs[0].token_ids) == 5
        assert_greedy(results[name])
    assert_no_memory_held(llm)


def test_two_requests_made_with_one_id_cannot_both_be_queued():
    engine = make_llm().engine
    first, second = (engine.new_request("a", [1, 2], exactly(2)) for _ in range(2))
    engine.enqueue(first)
    with pytest.raises(ValueError, match="'a' is already in use"):
        engine.enqueue(second)


def test_threads_that_share_an_llm_take_turns():
    llm, prompts = make_llm(), [[random_ids(5, seed=seed)] for seed in range(8)]
    expected = [answers(llm, prompt, exactly(8)) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: answers(llm, prompt, exactly(8)), prompts)) == expected
    assert_no_memory_held(llm)


def test_generate_makes_no_output_of_an_unfinished_answer():
    llm, made = make_llm(), []
    step = llm.engine.step
    llm.engine.step = lambda: made.append(step()) or made[-1]
    results = llm.generate([[1], [2]], [exactly(2), exactly(4)], use_tqdm=False)
    assert made == [[], results[:1], [], results[1:]]
