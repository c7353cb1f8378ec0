"""Text ends before the earliest stop string, and what may yet become one is held back."""

import random
from itertools import permutations

import pytest

from ...stepllm.text.detokenizer import split_at_stop
from ..helpers import SEED


@pytest.mark.parametrize(
    ("text", "stop", "shown"),
    [
        ("aENDb", ["END"], "a"),
        ("aEND", ["END"], "a"),
        ("END", ["END"], ""),
        ("a.b.c.", ["."], "a"),
        ("xyz", ["x", "y", "z"], ""),
        ("0123456789", ["89", "5", "34", "never"], "012"),
        ("xabcde", ["abcde", "bc", "d"], "x"),  # the earliest to begin is the last to end
        ("xabc", ["a", "ab", "abc"], "x"),
        ("a.b EN", ["END", "."], "a"),  # nothing is held after a stop
        ("xabc", ["abcd", "bc"], "xa"),  # a whole stop string beats an earlier start of one
        ("a+b (熊)\n\n", ["\n\n", "(熊", "."], "a+b "),
    ],
)
def test_text_ends_before_the_earliest_stop_in_whatever_order_they_are_given(text, stop, shown):
    for order in permutations(stop):
        assert split_at_stop(text, order) == (shown, "", True)


@pytest.mark.parametrize(
    ("text", "stop", "shown", "held"),
    [
        ("aEN", ["END"], "a", "EN"),
        ("abE", ["END"], "ab", "E"),
        ("EN", ["END"], "", "EN"),
        ("E", ["END"], "", "E"),
        ("EN EN", ["END"], "EN ", "EN"),
        ("xabc", ["c!", "abc!", "bc!!!!!!"], "x", "abc"),
        ("a\n", ["\nUser:", "END"], "a", "\n"),
        ("x" + "ab" * 40, ["ab" * 30 + "!"], "x" + "ab" * 10, "ab" * 30),
    ],
)
def test_longest_ending_that_begins_a_stop_is_held(text, stop, shown, held):
    for order in permutations(stop):
        assert split_at_stop(text, order) == (shown, held, False)


@pytest.mark.parametrize("text", ["", "ab", "ENb", "aND", "end", " EN "])
@pytest.mark.parametrize("stop", [(), ["END"], ["!", "END", ".*"]])
def test_text_that_cannot_become_a_stop_is_all_shown(text, stop):
    assert split_at_stop(text, stop) == (text, "", False)


def test_text_that_comes_in_pieces_is_cut_where_the_whole_text_would_be():
    rng = random.Random(SEED)
    for _ in range(200):
        pieces = ["".join(rng.choices("ab", k=rng.randint(0, 3))) for _ in range(8)]
        stop, shown, held = "".join(rng.choices("ab", k=rng.randint(1, 5))), "", ""
        for piece in pieces:
            safe, held, stopped = split_at_stop(held + piece, [stop])
            shown += safe
            if stopped:
                break
        before, found, _ = "".join(pieces).partition(stop)
        assert (shown + held, stopped) == (before, bool(found))
