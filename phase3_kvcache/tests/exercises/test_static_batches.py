"""`Engine.run`: groups that start and end together."""

import pytest

from ..helpers import append, exactly, greedy, limit_calls, make_llm


def scripted(slots):
    """An engine whose steps only append the token 7, and note the group and cache they got."""
    engine, steps = make_llm(max_num_seqs=slots, max_model_len=20).engine, []

    def step(group, cache):
        steps.append(("".join(request.request_id for request in group), cache))
        for request in group:
            if request.finish_reason is None:
                append(request, 7)

    engine._step = step
    limit_calls(engine, "_step", 100)
    return engine, steps


def requests_for(engine, lengths):
    """Called a, b, c and so on, with prompts of mixed lengths and answers of these."""
    return [
        engine.new_request("abcdefg"[i], [1] * (3 - i % 3), exactly(length))
        for i, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("slots", "lengths", "groups"),
    [
        (3, [], []),
        (3, [2], ["a"] * 2),
        (1, [2, 1, 3], ["a", "a", "b", "c", "c", "c"]),
        (2, [1, 1, 1, 2], ["ab", "cd", "cd"]),
        (3, [4, 1, 2, 1, 3, 1, 2], ["abc"] * 4 + ["def"] * 3 + ["g"] * 2),
    ],
)
def test_groups_are_taken_in_order_and_step_whole_until_all_are_done(slots, lengths, groups):
    engine, steps = scripted(slots)
    results = list(engine.run(requests_for(engine, lengths)))
    assert [group for group, _ in steps] == groups
    assert [result.request_id for result in results] == list("abcdefg"[: len(lengths)])
    assert [result.outputs[0].token_ids for result in results] == [[7] * n for n in lengths]


def test_each_group_has_one_cache_of_its_own_with_a_full_row_for_each_member():
    engine, steps = scripted(2)
    list(engine.run(requests_for(engine, [2, 1, 1, 2, 2])))
    caches = [cache for _, cache in steps]
    assert [caches.index(cache) for cache in caches] == [0, 0, 2, 2, 4, 4]
    assert [tuple(cache.keys.shape[1:3]) for cache in caches[::2]] == [(2, 20), (2, 20), (1, 20)]


def test_answers_come_when_their_group_ends_and_before_the_next_starts():
    engine, steps = scripted(2)
    results = engine.run(requests_for(engine, [1, 3, 2, 1, 4]))
    assert not steps
    assert [len(steps) for _ in results] == [3, 3, 5, 5, 9]


def test_group_ends_early_if_its_members_stop_early():
    engine, steps = scripted(2)
    requests = [engine.new_request(name, [1], greedy(9)) for name in "ab"]
    for request in requests:
        request.stop_token_ids = frozenset([7])
    assert [result.outputs[0].finish_reason for result in engine.run(requests)] == ["stop"] * 2
    assert len(steps) == 1
