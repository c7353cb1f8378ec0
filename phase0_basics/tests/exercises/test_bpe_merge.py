"""`merge_pair` and `apply_merges`."""

import random
from itertools import pairwise, product

import pytest

from ...stepllm.text.tokenizer import apply_merges, merge_pair
from .seeded import SEED


def word(spelling):
    return tuple(spelling.encode().split())


@pytest.mark.parametrize(
    ("before", "pair", "after"),
    [
        ("x y z a b", "a b", "x y z ab"),
        ("a b a b x a b", "a b", "ab ab x ab"),
        ("a a b b", "a b", "a ab b"),
        ("x a a a a a", "a a", "x aa aa a"),
        ("", "a b", ""),
    ],
)
def test_pair_is_merged_wherever_it_stands(before, pair, after):
    assert merge_pair(word(before), word(pair)) == word(after)


@pytest.mark.parametrize("spelling", ["ab c", "xa bc", "a bcx", "a b c", "a x bc", "bc x a"])
def test_only_whole_neighbouring_tokens_are_the_pair(spelling):
    assert merge_pair(word(spelling), word("a bc")) == word(spelling)


@pytest.mark.parametrize("spelling", ["", "a", "b a c"])
def test_word_without_a_ranked_pair_stays_as_it_is(spelling):
    assert apply_merges(word(spelling), {word("a b"): 0}) == word(spelling)
    assert apply_merges(word(spelling), {}) == word(spelling)


def test_rank_decides_and_not_the_place_in_the_word_or_in_the_table():
    ranks = {word("a b"): 70_000, word("b c"): 9, word("c d"): 10}
    assert apply_merges(word("a b c d"), ranks) == word("a bc d")
    assert apply_merges(word("a b d"), ranks) == word("ab d")


def test_new_neighbours_go_before_an_older_pair_of_higher_rank():
    ranks = {word("a b"): 0, word("ab c"): 1, word("c d"): 2}
    assert apply_merges(word("a b c d"), ranks) == word("abc d")


def test_merge_can_make_a_pair_of_lower_rank_than_its_own():
    assert apply_merges(word("a b c"), {word("a bc"): 0, word("b c"): 1}) == word("abc")


def test_merging_keeps_the_bytes_and_goes_on_until_no_pair_has_a_rank():
    rng = random.Random(SEED)
    pairs = rng.sample(list(product(word("a b aa ab ba bb aab abab"), repeat=2)), 40)
    ranks = {pair: rank for rank, pair in enumerate(pairs)}
    for length in range(1, 40):
        before = tuple(rng.choices(word("a b"), k=length))
        after = apply_merges(before, ranks)
        assert b"".join(after) == b"".join(before)
        assert ranks.keys().isdisjoint(pairwise(after))
