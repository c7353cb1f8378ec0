"""`Choice.allowed`, on a vocabulary of a few tokens."""

import random

import numpy as np
import pytest

from ...stepllm.structured.choice import Choice
from ...stepllm.structured.constraint import Vocabulary
from ..helpers import SEED

TOKENS = {name: name.encode() for name in ["a", "b", "c", "ab", "bc", "abc", "abca", "é"]}
TOKENS |= {"a2": b"a", "half": b"\xc3", "rest": b"\xa9", "special": b"", "end": b"", "end2": b""}
NAMES = random.Random(SEED).sample(list(TOKENS), len(TOKENS))  # by token id
ENDS = {"end", "end2"}


def choice_of(*choices):
    spelling = [(name, TOKENS[name]) for name in NAMES]
    return Choice(choices, Vocabulary(spelling, len(NAMES), {NAMES.index(end) for end in ENDS}))


def after(choice, written, prompt=""):
    token_ids = [NAMES.index(name) for name in f"{prompt} {written}".split()]
    mask = choice.allowed(token_ids, len(prompt.split()))
    assert mask.dtype == np.uint8 and mask.shape == (2,), "14 tokens take two bytes"
    return {NAMES[i] for i in np.flatnonzero(np.unpackbits(mask, bitorder="little"))}


def test_every_token_that_begins_a_choice_may_come_first_from_the_shortest_to_the_longest():
    assert after(choice_of("abcab"), "") == {"a", "a2", "ab", "abc", "abca"}


def test_a_token_may_reach_the_end_of_a_choice_but_not_pass_it():
    assert after(choice_of("abc"), "") == {"a", "a2", "ab", "abc"}
    assert after(choice_of("ab"), "a") == {"b"}


def test_each_choice_that_still_fits_adds_its_tokens():
    assert after(choice_of("cbc", "ca", "aé", "cc"), "c") == {"b", "bc", "a", "a2", "c"}


@pytest.mark.parametrize("written", ["ab", "a b", "a2 b"])
def test_a_whole_choice_may_end_or_go_on_to_a_longer_one_however_it_was_spelled(written):
    assert after(choice_of("abc", "ab", "abb"), written) == {"b", "c"} | ENDS


def test_the_prompt_is_no_part_of_the_answer():
    assert after(choice_of("abc"), "ab", prompt="c a") == {"c"}


def test_an_empty_choice_may_end_at_once():
    assert after(choice_of("", "c"), "") == {"c"} | ENDS


def test_a_character_may_be_written_in_parts():
    assert after(choice_of("éc"), "") == {"é", "half"}
    assert after(choice_of("éc"), "half") == {"rest"}
    assert after(choice_of("éc"), "half rest") == after(choice_of("éc"), "é") == {"c"}


@pytest.mark.parametrize("written", ["abc", "b", "bc", "abca", "c a"])
def test_an_answer_that_cannot_go_on_may_only_end(written):
    assert after(choice_of("abc"), written) == ENDS


def test_the_mask_depends_on_nothing_that_was_asked_before():
    choice = choice_of("ab", "cb", "cc")
    masks = [after(choice, written) for written in ("a b", "c", "a", "")]
    assert masks == [ENDS, {"b", "c"}, {"b"}, {"a", "a2", "ab", "c"}]
