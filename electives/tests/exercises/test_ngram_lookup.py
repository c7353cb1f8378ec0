import numpy as np
import pytest

from ...stepllm.speculation import drafters


def look_up(token_ids, *limits, **more):
    return drafters.look_up(np.array(token_ids), *limits, **more)


@pytest.mark.parametrize("count", range(8))
def test_drafts_stop_at_the_count_or_at_the_end_of_the_text(count):
    assert look_up([9, 1, 2, 0, 4, 5, 1, 2], count) == [0, 4, 5, 1, 2][:count]


def test_the_latest_of_many_occurrences_wins():
    tokens = [1, 2, 5, 1, 2, 6, 1, 2, 7, 1, 2, 8, 0, 1, 2]
    assert look_up(tokens, 2) == [8, 0]


@pytest.mark.parametrize(("longest", "draft"), [(1, 10), (2, 20), (3, 30), (4, 40), (99, 50)])
def test_the_longest_ending_within_the_limit_beats_later_and_shorter_ones(longest, draft):
    tokens = [0, 1, 2, 3, 4, 50, 1, 2, 3, 4, 40, 2, 3, 4, 30, 3, 4, 20, 4, 10, 0, 1, 2, 3, 4]
    assert look_up(tokens, 1, shortest=1, longest=longest) == [draft]


@pytest.mark.parametrize(("shortest", "drafts"), [(1, [7]), (3, [7]), (4, [])])
def test_an_ending_must_match_for_at_least_the_shortest_length(shortest, drafts):
    assert look_up([5, 1, 2, 3, 7, 1, 2, 3], 1, shortest) == drafts


def test_an_occurrence_may_open_the_text_but_not_wrap_round_it():
    assert look_up([0, 7, 0], 1, shortest=1) == [7]
    assert look_up([3, 8, 3, 3], 1) == []


def test_an_occurrence_may_overlap_the_ending():
    assert look_up([1, 2, 1, 2, 1], 4) == [2, 1]
    assert look_up([0, 0], 4, shortest=1) == [0]


def test_every_token_of_the_ending_must_match():
    assert look_up([1, 9, 3, 7, 1, 2, 3], 1) == []
    assert look_up([1, 22, 7, 12, 2], 1) == []


def test_a_text_too_short_to_repeat_gives_nothing():
    assert look_up([4], 3, shortest=1) == look_up([4, 4], 3) == []


def test_the_text_is_unchanged_and_the_drafts_are_a_list():
    tokens = np.array([1, 2, 3, 1, 2])
    drafts = drafters.look_up(tokens, 2)
    assert isinstance(drafts, list) and [type(draft) for draft in drafts] == [int, int]
    assert tokens.tolist() == [1, 2, 3, 1, 2]
