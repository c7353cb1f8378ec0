"""`Cursor.advance`."""

import random

from ...stepllm import CompletionOutput, Logprob
from ...stepllm.server.job import Cursor, Delta
from ..helpers import SEED


def test_the_deltas_add_up_to_the_answer_however_text_and_tokens_grow():
    rng, cursor = random.Random(SEED), Cursor(4, 0.0)
    text, token_ids, logprobs = "", [], []
    for step in range(30):
        new_text = rng.choice(["", "a", "aa", " 熊猫", "🐼\n"])
        new_ids = rng.choices([0, 1, 700], k=rng.randint(1, 4))
        new_logprobs = [{i: Logprob(-rng.random(), 1)} for i in new_ids]
        text, token_ids, logprobs = text + new_text, token_ids + new_ids, logprobs + new_logprobs
        delta = cursor.advance(CompletionOutput(text, token_ids, None, logprobs, 1), step / 2)
        assert delta == Delta(4, new_text, new_ids, new_logprobs, first=step == 0)
        assert cursor == Cursor(4, step / 2, len(text), len(token_ids))


def test_an_answer_that_has_not_grown_gives_an_empty_delta_with_its_finish_reason():
    cursor, logprobs = Cursor(0, 9.0, num_chars=2, num_tokens=1), [{5: Logprob(-1.0, 1)}]
    delta = cursor.advance(CompletionOutput("Hi", [5], "stop", logprobs, 0), 0.0)
    assert delta == Delta(0, "", [], [], "stop")
    assert cursor == Cursor(0, 0.0, 2, 1)


def test_a_delta_is_first_until_a_token_has_been_passed_on():
    cursor = Cursor(2, 0.0)
    assert cursor.advance(CompletionOutput("", [], None, [], 0), 1.0) == Delta(
        2, "", [], [], first=True
    )
    assert cursor.advance(CompletionOutput("", [0], None, None, 0), 2.0).first
    assert not cursor.advance(CompletionOutput("a", [0, 0], None, None, 0), 3.0).first


def test_the_answer_is_left_whole():
    answer = CompletionOutput("A fox", [5, 6], "length", [{5: None}, {6: None}], 0)
    Cursor(3, 0.0, num_chars=1, num_tokens=1).advance(answer, 1.0)
    assert answer == CompletionOutput("A fox", [5, 6], "length", [{5: None}, {6: None}], 0)
