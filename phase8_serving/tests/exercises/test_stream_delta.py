"""`Cursor.advance`."""

import random

from ...stepllm import CompletionOutput
from ...stepllm.server.job import Cursor, Delta
from ..helpers import SEED


def so_far(text, token_ids, finish_reason=None):
    return CompletionOutput(text, token_ids, finish_reason, logprobs=None, index=1)


def test_the_deltas_add_up_to_the_answer_however_text_and_tokens_grow():
    rng, cursor, text, token_ids = random.Random(SEED), Cursor(4), "", []
    for step in range(30):
        new_text = rng.choice(["", "a", "aa", " 熊猫", "🐼\n"])
        new_ids = rng.choices([0, 1, 700], k=rng.randint(1, 4))
        text, token_ids = text + new_text, token_ids + new_ids
        delta = cursor.advance(so_far(text, token_ids))
        assert delta == Delta(4, new_text, new_ids, first=step == 0)
        assert cursor == Cursor(4, len(text), len(token_ids))


def test_an_answer_that_has_not_grown_gives_an_empty_delta_with_its_finish_reason():
    cursor = Cursor(0, num_chars=2, num_tokens=1)
    assert cursor.advance(so_far("Hi", [5], "stop")) == Delta(0, "", [], "stop")
    assert cursor == Cursor(0, 2, 1)


def test_a_delta_is_first_until_a_token_has_been_passed_on():
    cursor = Cursor(2)
    assert cursor.advance(so_far("", [])) == Delta(2, "", [], first=True)
    assert cursor.advance(so_far("", [0])).first
    assert not cursor.advance(so_far("a", [0, 0])).first


def test_the_answer_is_left_whole():
    answer = so_far("A fox", [5, 6], "length")
    Cursor(3, num_chars=1, num_tokens=1).advance(answer)
    assert answer == so_far("A fox", [5, 6], "length")
