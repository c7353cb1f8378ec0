"""`CallSplitter.feed`."""

import random

import pytest

from ...stepllm.text.call_forms import HERMES
from ...stepllm.text.tool_calls import Call, CallSplitter
from ..helpers import SEED


def write_call(name, arguments):
    return HERMES.write([{"name": name, "arguments": arguments}])


ONE, TWO, THREE = (write_call("f", {"n": n}) for n in (1, 2, 3))
CALLS = [Call("f", f'{{"n": {n}}}') for n in (1, 2, 3)]
UNKNOWN = write_call("g", {})


def fed(*pieces):
    """What each piece gives. The final one is `last`."""
    splitter = CallSplitter({"f"})
    return [splitter.feed(piece, i == len(pieces)) for i, piece in enumerate(pieces, start=1)]


@pytest.mark.parametrize("last", [False, True])
def test_one_piece_gives_all_of_its_calls_and_all_of_its_text_in_order(last):
    piece = f"a{ONE}b{UNKNOWN}c{TWO}{THREE}d"
    assert CallSplitter({"f"}).feed(piece, last) == (f"ab{UNKNOWN}cd", CALLS)


def test_a_block_is_given_up_with_its_last_character_and_only_once():
    assert fed(f"a{ONE[:-1]}", ">", "", "") == [("a", []), ("", CALLS[:1]), ("", []), ("", [])]
    assert fed(UNKNOWN[:-1], ">", "") == [("", []), (UNKNOWN, []), ("", [])]


def test_a_closing_tag_alone_is_text_and_one_inside_a_string_closes_nothing():
    assert fed("a</tool_call>b", "") == [("a</tool_call>b", []), ("", [])]
    call = write_call("f", {"s": "</tool_call>"})
    assert fed(call[:-1], ">") == [("", []), ("", [Call("f", '{"s": "</tool_call>"}')])]


@pytest.mark.parametrize("held", ["<", "<tool_call", "<tool_call>", ONE[:-1]])
def test_what_is_held_at_the_last_piece_follows_the_text_before_it(held):
    assert fed(f"a {held}") == [(f"a {held}", [])]
    assert fed(f"a {held}", "") == [("a", []), (f" {held}", [])]


def test_whitespace_at_the_end_stays_unless_any_piece_had_a_call():
    assert fed("a \n", "") == [("a", []), (" \n", [])]
    assert fed(f"{UNKNOWN}\n") == [(f"{UNKNOWN}\n", [])]
    assert fed("a<tool_call> \n") == [("a<tool_call> \n", [])]
    assert fed(ONE, "a \n") == [("", CALLS[:1]), ("a", [])]
    assert fed(f"{ONE}{UNKNOWN}\n") == [(UNKNOWN, CALLS[:1])]


def test_many_cuts_at_random_change_nothing():
    rng, text = random.Random(SEED), f"a <<{ONE}\n{UNKNOWN} b<tool{TWO}\n{THREE} c <tool_c"
    for _ in range(20):
        cuts = sorted(rng.choices(range(len(text) + 1), k=12))
        results = fed(*(text[i:j] for i, j in zip([0, *cuts], [*cuts, None], strict=True)))
        assert "".join(shown for shown, _ in results) == f"a <<\n{UNKNOWN} b<tool\n c <tool_c"
        assert [call for _, calls in results for call in calls] == CALLS
